// As much of a driver as a Residence calls. A graph is a function, which starts the kernel.

int status;  // of the stream

int cuGraphLaunch(void (*graph)(void)) { return status ? status : (graph(), 0); }
int cuStreamQuery(void) { return status ? status : 600; }  // not ready

int cuGetErrorString(int error, const char** text) {
  *text = "an illegal address";
  return 0;
}

#define DOES_NOTHING(name) \
  int name(void) { return 0; }
DOES_NOTHING(cuCtxPushCurrent_v2)
DOES_NOTHING(cuCtxPopCurrent_v2)
DOES_NOTHING(cuEventCreate)
DOES_NOTHING(cuEventDestroy_v2)
DOES_NOTHING(cuEventRecord)
DOES_NOTHING(cuEventQuery)
DOES_NOTHING(cuEventSynchronize)
DOES_NOTHING(cuEventElapsedTime)
DOES_NOTHING(cuStreamSynchronize)
DOES_NOTHING(cuStreamWaitEvent)
DOES_NOTHING(cuMemcpyHtoDAsync_v2)
DOES_NOTHING(cuMemcpyDtoHAsync_v2)
