// It compiles only if our declarations agree with the kernel's.
#include <linux/kfd_ioctl.h>

#include <cstddef>

#include "amd/abi.hpp"

using namespace crosslane::amd;

#define SAME(ours, theirs) static_assert(uint64_t(ours) == uint64_t(theirs))
#define FIELD(Ours, ours, Theirs, theirs)               \
  SAME(offsetof(Ours, ours), offsetof(Theirs, theirs)); \
  SAME(sizeof(Ours{}.ours), sizeof(Theirs{}.theirs))
#define TRAP(ours, theirs) FIELD(DebugTrap, ours, kfd_ioctl_dbg_trap_args, theirs)
#define ENTRY(ours, theirs) FIELD(QueueEntry, ours, kfd_queue_snapshot_entry, theirs)

SAME(kGetVersion, AMDKFD_IOC_GET_VERSION);
SAME(kSetCuMask, AMDKFD_IOC_SET_CU_MASK);
SAME(kDebugTrap, AMDKFD_IOC_DBG_TRAP);
SAME(Op::kEnable, KFD_IOC_DBG_TRAP_ENABLE);
SAME(Op::kDisable, KFD_IOC_DBG_TRAP_DISABLE);
SAME(Op::kSendRuntimeEvent, KFD_IOC_DBG_TRAP_SEND_RUNTIME_EVENT);
SAME(Op::kSuspend, KFD_IOC_DBG_TRAP_SUSPEND_QUEUES);
SAME(Op::kResume, KFD_IOC_DBG_TRAP_RESUME_QUEUES);
SAME(Op::kQueryEvent, KFD_IOC_DBG_TRAP_QUERY_DEBUG_EVENT);
SAME(Op::kQueueSnapshot, KFD_IOC_DBG_TRAP_GET_QUEUE_SNAPSHOT);
SAME(kQueueIsNew, KFD_EC_MASK(EC_QUEUE_NEW));
SAME(kRuntimeChanged, KFD_EC_MASK(EC_PROCESS_RUNTIME));
SAME(kIdError, uint32_t(KFD_DBG_QUEUE_ERROR_MASK));
SAME(kIdInvalid, uint32_t(KFD_DBG_QUEUE_INVALID_MASK));
SAME(kCompute, KFD_IOC_QUEUE_TYPE_COMPUTE);
SAME(kComputeAql, KFD_IOC_QUEUE_TYPE_COMPUTE_AQL);

SAME(sizeof(Version), sizeof(kfd_ioctl_get_version_args));
FIELD(Version, major, kfd_ioctl_get_version_args, major_version);
FIELD(Version, minor, kfd_ioctl_get_version_args, minor_version);

SAME(sizeof(CuMask), sizeof(kfd_ioctl_set_cu_mask_args));
FIELD(CuMask, queue_id, kfd_ioctl_set_cu_mask_args, queue_id);
FIELD(CuMask, bits, kfd_ioctl_set_cu_mask_args, num_cu_mask);
FIELD(CuMask, mask, kfd_ioctl_set_cu_mask_args, cu_mask_ptr);

SAME(sizeof(RuntimeInfo), sizeof(kfd_runtime_info));
FIELD(RuntimeInfo, state, kfd_runtime_info, runtime_state);

SAME(sizeof(QueueEntry), sizeof(kfd_queue_snapshot_entry));
ENTRY(exceptions, exception_status);
ENTRY(write_pointer, write_pointer_address);
ENTRY(read_pointer, read_pointer_address);
ENTRY(id, queue_id);
ENTRY(gpu_id, gpu_id);
ENTRY(type, queue_type);

SAME(sizeof(DebugTrap), sizeof(kfd_ioctl_dbg_trap_args));
TRAP(pid, pid);
TRAP(op, op);
TRAP(enable.exceptions, enable.exception_mask);
TRAP(enable.info, enable.rinfo_ptr);
TRAP(enable.info_size, enable.rinfo_size);
TRAP(enable.event_file, enable.dbg_fd);
TRAP(event.exceptions, send_runtime_event.exception_mask);
TRAP(event.gpu_id, send_runtime_event.gpu_id);
TRAP(event.queue_id, send_runtime_event.queue_id);
TRAP(event.exceptions, query_debug_event.exception_mask);
TRAP(suspend.to_clear, suspend_queues.exception_mask);
TRAP(suspend.ids, suspend_queues.queue_array_ptr);
TRAP(suspend.count, suspend_queues.num_queues);
TRAP(suspend.grace_period, suspend_queues.grace_period);
TRAP(resume.ids, resume_queues.queue_array_ptr);
TRAP(resume.count, resume_queues.num_queues);
TRAP(snapshot.to_clear, queue_snapshot.exception_mask);
TRAP(snapshot.entries, queue_snapshot.snapshot_buf_ptr);
TRAP(snapshot.count, queue_snapshot.num_queues);
TRAP(snapshot.entry_size, queue_snapshot.entry_size);
