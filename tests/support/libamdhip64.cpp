/* A stand-in for HIP's runtime, built against its own header, so that a call with the wrong
 * arguments shows without a GPU. A module's image is the path of a library for the emulator. */
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <map>
#include <set>
#include <vector>

namespace {
std::set<void *> allocations;
int ticks, current = 1; /* As another library left it. */

hipError_t run(hipFunction_t function, unsigned blocks, unsigned threads, unsigned shared, void **parameters) {
  typedef const char *Emulate(void *, const void *, size_t, size_t, size_t, size_t, size_t);
  auto emulate = (Emulate *)dlsym(RTLD_DEFAULT, "lumora_emulate");
  if (current || threads != 256 || shared > 64 << 10) return hipErrorInvalidValue;
  return emulate(function, parameters[0], *(size_t *)parameters[1], blocks, threads, shared, 0) ? hipErrorLaunchFailure : hipSuccess;
}

/* Another library's stream, which runs as late as it may: only when something waits for it. */
struct Copy { void *to, *from; size_t bytes; };
std::vector<Copy> other_stream;
}  // namespace

#define NEEDS(condition) if (!(condition)) return hipErrorInvalidValue
#define DOES(...) { __VA_ARGS__; return hipSuccess; }
/* Releases differ in whether this is const. */
template <class T> T source_of(hipError_t(hipDeviceptr_t, T, size_t));
typedef decltype(source_of(hipMemcpyHtoD)) Source;

extern "C" {
void copy_on_other_stream(void *to, void *from, size_t bytes) { other_stream.push_back({to, from, bytes}); }
void finish_other_stream() {
  for (const Copy &copy : other_stream) memcpy(copy.to, copy.from, copy.bytes);
  other_stream.clear();
}

hipError_t hipGetDeviceCount(int *count) DOES(*count = atoi(getenv("GPUS")))
hipError_t hipGetDevice(int *number) DOES(*number = current)
hipError_t hipSetDevice(int number) DOES(current = number)
hipError_t hipDeviceGetName(char *name, int size, hipDevice_t) DOES(snprintf(name, size, "Stand-in"))
hipError_t hipGetDeviceProperties(hipDeviceProp_t *all, int) DOES(*all = {}; strcpy(all->gcnArchName, "gfx942:xnack-"))
hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t name, int) DOES(
  *value = std::map<int, int>{{hipDeviceAttributeMultiprocessorCount, 2}, {hipDeviceAttributeWarpSize, 64},
                              {hipDeviceAttributeCooperativeLaunch, 1}}.at(name))

hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t) DOES(*bytes = 5ul << 30)
hipError_t hipMalloc(void **address, size_t bytes) DOES(
  NEEDS(bytes);
  if (bytes >> 32 || allocations.size() > 200) return hipErrorOutOfMemory;
  allocations.insert(*address = aligned_alloc(256, (bytes + 255) / 256 * 256)))
hipError_t hipFree(void *address) DOES(NEEDS(allocations.erase(address)); free(address))
hipError_t hipMemsetD8(hipDeviceptr_t to, unsigned char value, size_t bytes) DOES(memset(to, value, bytes))
hipError_t hipMemcpyHtoD(hipDeviceptr_t to, Source from, size_t bytes) DOES(memcpy(to, from, bytes))
hipError_t hipMemcpyDtoH(void *to, hipDeviceptr_t from, size_t bytes) DOES(memcpy(to, from, bytes))
hipError_t hipStreamSynchronize(hipStream_t) DOES()
hipError_t hipDeviceSynchronize() DOES(NEEDS(!current); finish_other_stream())

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) DOES(NEEDS(*module = (hipModule_t)dlopen((const char *)image, RTLD_NOW)))
hipError_t hipModuleUnload(hipModule_t module) DOES(NEEDS(!dlclose(module)))
hipError_t hipModuleGetGlobal(hipDeviceptr_t *address, size_t *bytes, hipModule_t module, const char *name) DOES(
  NEEDS(*address = dlsym(module, name)); *bytes = 4)
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) DOES(
  NEEDS(*function = (hipFunction_t)dlsym(module, name)))
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int *count, hipFunction_t, int threads, size_t shared) DOES(
  NEEDS(threads == 256); *count = (64 << 10) / shared)

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                            unsigned ty, unsigned tz, unsigned shared, hipStream_t, void **parameters) {
  NEEDS(y * z * ty * tz == 1 && x <= 2 * ((64 << 10) / shared));
  return run(function, x, threads, shared, parameters);
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned ty,
                                 unsigned tz, unsigned shared, hipStream_t, void **parameters, void **extra) {
  NEEDS(y * z * ty * tz == 1 && !extra);
  return run(function, x, threads, shared, parameters);
}

hipError_t hipEventCreate(hipEvent_t *event) DOES(*event = (hipEvent_t) new int)
hipError_t hipEventRecord(hipEvent_t event, hipStream_t) DOES(*(int *)event = ++ticks)
hipError_t hipEventSynchronize(hipEvent_t) DOES()
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t end) DOES(
  *milliseconds = *(int *)end - *(int *)start; NEEDS(*milliseconds > 0))
hipError_t hipEventDestroy(hipEvent_t event) DOES(delete (int *)event)
}
