// Compiles only if what the guest library declares agrees with NVIDIA's headers.
#include <cupti.h>

#include <cstddef>

#include "abi.hpp"

using namespace crosslane::guest;

#define SAME(ours, field, theirs, their_field)                            \
  static_assert(offsetof(ours, field) == offsetof(theirs, their_field) && \
                sizeof(ours::field) == sizeof(theirs::their_field))

SAME(Call, site, CUpti_CallbackData, callbackSite);
SAME(Call, arguments, CUpti_CallbackData, functionParams);
SAME(Call, context, CUpti_CallbackData, context);
SAME(Call, context_id, CUpti_CallbackData, contextUid);
SAME(KernelArguments, stream, cuLaunchKernel_params, hStream);
SAME(KernelArguments, stream, cuLaunchKernel_ptsz_params, hStream);
SAME(KernelArguments, stream, cuLaunchCooperativeKernel_params, hStream);
SAME(KernelArguments, stream, cuLaunchCooperativeKernel_ptsz_params, hStream);
SAME(ConfiguredArguments, config, cuLaunchKernelEx_params, config);
SAME(ConfiguredArguments, config, cuLaunchKernelEx_ptsz_params, config);
SAME(LaunchConfig, stream, CUlaunchConfig, hStream);
SAME(GraphArguments, graph, cuGraphLaunch_params, hGraph);
SAME(GraphArguments, stream, cuGraphLaunch_params, hStream);
SAME(GraphArguments, graph, cuGraphLaunch_ptsz_params, hGraphExec);
SAME(GraphArguments, stream, cuGraphLaunch_ptsz_params, hStream);

static_assert(kWaitUntilEqual == CU_STREAM_WAIT_VALUE_EQ);
static_assert(kPortableAndMapped == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
static_assert(kNotCapturing == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kDriverDomain == CUPTI_CB_DOMAIN_DRIVER_API && kEnter == CUPTI_API_ENTER);
static_assert(kHasSubscriber == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);

int main() {
  return Handle(CU_STREAM_LEGACY) != kLegacyStream ||
         Handle(CU_STREAM_PER_THREAD) != kPerThreadStream;
}
