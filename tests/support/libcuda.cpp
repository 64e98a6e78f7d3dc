/* A stand-in for NVIDIA's driver, built against its own header, so that a call with the wrong
 * arguments shows without a GPU. A module's image is the path of a library for the emulator. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <chrono>
#include <map>
#include <string>
#include <vector>

namespace {
struct Launch { void *function; unsigned long long words[23], start, blocks, threads, shared; };
thread_local std::vector<CUcontext> contexts;
std::map<CUdeviceptr, size_t> allocations; /* With their bytes. */
std::map<void *, int> allowed_shared;

CUresult run(const Launch &l) {
  typedef const char *Emulate(void *, const void *, size_t, size_t, size_t, size_t, size_t);
  auto emulate = (Emulate *)dlsym(RTLD_DEFAULT, "lumora_emulate");
  if (l.shared > (size_t)allowed_shared[l.function]) return CUDA_ERROR_INVALID_VALUE;
  return emulate(l.function, l.words, l.start, l.blocks, l.threads, l.shared, 0) ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

Launch launch_of(CUfunction function, unsigned blocks, unsigned threads, unsigned shared, void **parameters) {
  Launch launch = {function, {}, *(unsigned long long *)parameters[1], blocks, threads, shared};
  memcpy(launch.words, parameters[0], sizeof launch.words);
  return launch;
}

typedef std::vector<Launch> Graph;

/* Another library's stream, which runs as late as it may: only when something waits for it. */
struct Copy { void *to, *from; size_t bytes; };
std::vector<Copy> other_stream;
size_t copies_done;
std::map<CUevent, size_t> copies_before;
/* Launches are numbered. The other stream's new work comes after this many of them. */
size_t launches, launches_awaited;
std::map<CUevent, size_t> launches_before;

void finish_copies(size_t count) {
  for (; copies_done < count; copies_done++) {
    const Copy &copy = other_stream[copies_done];
    memcpy(copy.to, copy.from, copy.bytes);
  }
}
}  // namespace

extern "C" void copy_on_other_stream(void *to, void *from, size_t bytes) { other_stream.push_back({to, from, bytes}); }
extern "C" void finish_other_stream() { finish_copies(other_stream.size()); }
extern "C" int can_other_stream_overtake() { return launches_awaited < launches; }

#define NEEDS(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define ANYWHERE(...) { __VA_ARGS__; return CUDA_SUCCESS; }
#define IN_CONTEXT(...) ANYWHERE(if (contexts.empty() || contexts.back() != (CUcontext)8) return CUDA_ERROR_INVALID_CONTEXT; __VA_ARGS__)

CUresult cuInit(unsigned) ANYWHERE()
CUresult cuDriverGetVersion(int *version) ANYWHERE(*version = 13000)
CUresult cuDeviceGet(CUdevice *device, int number) ANYWHERE(*device = number)
CUresult cuDeviceGetName(char *name, int size, CUdevice) ANYWHERE(snprintf(name, size, "Stand-in"))
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice) ANYWHERE(
  *value = std::map<int, int>{{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, atoi(getenv("MAJOR"))},
                              {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
                              {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 2},
                              {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10}}.at(name))
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) ANYWHERE(*bytes = 5ul << 30)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) ANYWHERE(*context = (CUcontext)8)
CUresult cuCtxPushCurrent(CUcontext context) ANYWHERE(contexts.push_back(context))
CUresult cuCtxPopCurrent(CUcontext *context) ANYWHERE(*context = contexts.back(); contexts.pop_back())
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice) ANYWHERE(*pool = (CUmemoryPool)8)
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void *value) ANYWHERE(NEEDS(*(cuuint64_t *)value))

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream) IN_CONTEXT(
  NEEDS(bytes);
  if (bytes >> 32 || allocations.size() > 200) return CUDA_ERROR_OUT_OF_MEMORY;
  allocations[*address = (CUdeviceptr)aligned_alloc(256, (bytes + 255) / 256 * 256)] = bytes)
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) IN_CONTEXT(
  NEEDS(allocations.count(address));
  memset((void *)address, 0xff, allocations.extract(address).mapped()); /* As its next user might. */
  free((void *)address))
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t bytes) IN_CONTEXT(memset((void *)to, value, bytes))
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) IN_CONTEXT(memcpy((void *)to, from, bytes))
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream) IN_CONTEXT(memcpy((void *)to, from, bytes))
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) IN_CONTEXT(memcpy(to, (void *)from, bytes))
CUresult cuStreamSynchronize(CUstream) IN_CONTEXT()

CUresult cuModuleLoadData(CUmodule *module, const void *image) IN_CONTEXT(NEEDS(*module = (CUmodule)dlopen((const char *)image, RTLD_NOW)))
CUresult cuModuleUnload(CUmodule module) IN_CONTEXT(NEEDS(!dlclose(module)))
CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *bytes, CUmodule module, const char *name) IN_CONTEXT(
  NEEDS(*address = (CUdeviceptr)dlsym(module, name)); *bytes = 4)
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) IN_CONTEXT(NEEDS(*function = (CUfunction)dlsym(module, name)))
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) IN_CONTEXT(
  NEEDS(name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 227 << 10);
  allowed_shared[function] = value)
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, CUfunction, int threads, size_t shared) IN_CONTEXT(
  NEEDS(threads == 256 || threads == 384); *count = std::min<size_t>(8, (228 << 10) / (shared + 1024)))

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                   unsigned ty, unsigned tz, unsigned shared, CUstream, void **parameters) IN_CONTEXT(
  NEEDS(y * z * ty * tz == 1); launches++; return run(launch_of(function, x, threads, shared, parameters)))

CUresult cuGraphCreate(CUgraph *graph, unsigned) IN_CONTEXT(*graph = (CUgraph) new Graph)
CUresult cuGraphDestroy(CUgraph graph) IN_CONTEXT(delete (Graph *)graph)
CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph handle, const CUgraphNode *after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *p) IN_CONTEXT(
  Graph &graph = *(Graph *)handle;
  NEEDS(p->gridDimY * p->gridDimZ * p->blockDimY * p->blockDimZ == 1);
  for (size_t i = 0; i < count; i++) NEEDS(size_t(after[i]) - 1 < graph.size());
  graph.push_back(launch_of(p->func, p->gridDimX, p->blockDimX, p->sharedMemBytes, p->kernelParams));
  *node = (CUgraphNode)graph.size())
CUresult cuGraphInstantiate(CUgraphExec *copy, CUgraph graph, unsigned long long) IN_CONTEXT(*copy = (CUgraphExec) new Graph(*(Graph *)graph))
CUresult cuGraphExecDestroy(CUgraphExec graph) IN_CONTEXT(delete (Graph *)graph)
CUresult cuGraphLaunch(CUgraphExec graph, CUstream) IN_CONTEXT(for (const Launch &launch : *(Graph *)graph) NEEDS(!run(launch)))

typedef std::chrono::steady_clock::time_point Time;
CUresult cuEventCreate(CUevent *event, unsigned) IN_CONTEXT(*event = (CUevent) new Time)
CUresult cuEventDestroy(CUevent event) IN_CONTEXT(delete (Time *)event)
CUresult cuEventRecord(CUevent event, CUstream) IN_CONTEXT(
  *(Time *)event = std::chrono::steady_clock::now(); launches_before[event] = launches; copies_before[event] = 0)
CUresult cuCtxRecordEvent(CUcontext context, CUevent event) IN_CONTEXT(
  NEEDS(context == (CUcontext)8); copies_before[event] = other_stream.size())
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) IN_CONTEXT(
  NEEDS(!stream && !flags); finish_copies(copies_before[event]))
CUresult cuCtxWaitEvent(CUcontext context, CUevent event) IN_CONTEXT(
  NEEDS(context == (CUcontext)8); launches_awaited = launches_before[event])
CUresult cuEventQuery(CUevent) IN_CONTEXT()
CUresult cuEventSynchronize(CUevent) IN_CONTEXT()
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) IN_CONTEXT(
  *milliseconds = std::chrono::duration<float, std::milli>(*(Time *)end - *(Time *)start).count())

/* The header has given each function the name of its latest version. */
CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *) ANYWHERE(
  Dl_info own;
  dladdr((void *)run, &own);
  void *library = dlopen(own.dli_fname, RTLD_NOW);
  *function = dlsym(library, (std::string(name) + "_v2").c_str()) ?: dlsym(library, name))
