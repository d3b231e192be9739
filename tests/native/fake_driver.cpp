// Stands in for libcuda and libcufft, and prints what a reader asks of them.
// A kernel's image is text that begins with its number of parameters.
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace {

struct Module { std::string image; uintptr_t context; };
constexpr uintptr_t kCapturingStream = 0x20;
constexpr int kInvalidContext = 201;
thread_local std::vector<uintptr_t> contexts{0};  // GPU n has the context n + 1.
thread_local int captureMode = 0;
std::atomic<long> live, allocations, plans;

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
template <class... T> int say(const char* format, T... values) {
  if (!getenv("FAKE_QUIET")) printf(format, values...), fflush(stdout);
  return 0;
}
// Allocating or freeing in any but the relaxed mode would break another thread's capture.
int acquire(int change) {
  if (captureMode != 2 || !contexts.back()) abort();
  live += change;
  return 0;
}

}  // namespace

extern "C" {

long fakeLiveHandles() { return live; }

int cuGetProcAddress_v2(const char* name, void** found, int, uint64_t, int* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  *found = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*found) *found = dlsym(self, name);
  if (status) *status = !*found;
  return 0;
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = setting("FAKE_DRIVER", 99000), 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Fake"), 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  const int card = setting("FAKE_CARD", 90);
  return *value = attribute == 75 ? card / 10 : attribute == 76 ? card % 10 : 132, 0;
}
int cuDevicePrimaryCtxRetain(uintptr_t* context, int device) { return *context = device + 1, 0; }
int cuCtxGetCurrent(uintptr_t* context) { return *context = contexts.back(), 0; }
int cuCtxSetCurrent(uintptr_t context) { return contexts.back() = context, 0; }
int cuCtxPushCurrent_v2(uintptr_t context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(uintptr_t* context) { return *context = contexts.back(), contexts.pop_back(), 0; }
int cuCtxGetDevice(int* device) { return *device = contexts.back() - 1, 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, captureMode), 0; }

int cuModuleLoadData(Module** module, const char* image) {
  *module = new Module{image, contexts.back()};
  return acquire(1), say("load %s\n", image);
}
int cuModuleUnload(Module* module) {
  if (module->context != contexts.back()) abort();
  return delete module, acquire(-1);
}
int cuModuleGetFunction(Module** function, Module* module, const char*) { return *function = module, 0; }
int cuFuncSetAttribute(Module*, int attribute, int value) { return say("set %d %d\n", attribute, value); }
int cuMemAlloc_v2(uint64_t* memory, size_t bytes) {
  return *memory = ++allocations << 44, acquire(1), say("allocate %zu\n", bytes);
}
int cuMemFree_v2(uint64_t) { return acquire(-1); }
int cuMemcpyHtoDAsync_v2(uint64_t, const unsigned char* data, size_t bytes, void*) {
  unsigned sum = 0;
  for (size_t i = 0; i < bytes; ++i) sum = 31 * sum + data[i];
  return say("upload %u\n", sum);
}
int cuStreamCreate(uintptr_t* stream, unsigned) { return *stream = 0x30, ++live, 0; }
int cuStreamDestroy_v2(uintptr_t) { return --live, 0; }
int cuStreamSynchronize(uintptr_t) { return say("%s\n", "wait"); }
int cuStreamIsCapturing(uintptr_t stream, int* status) { return *status = stream == kCapturingStream, 0; }

int cuLaunchKernel(Module* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned shared, uintptr_t stream, int64_t** arguments, void**) {
  if (function->context != contexts.back()) return kInvalidContext;
  if (getenv("FAKE_QUIET")) return 0;
  say("launch %s: %u %u %u %zu:", function->image.c_str(), blocks, threads, shared, stream);
  for (int i = 0; i < std::stoi(function->image); ++i) say(" %ld", *arguments[i]);
  return say("%s\n", "");
}

int cufftCreate(int* plan) { return *plan = ++plans, acquire(1); }
int cufftDestroy(int plan) { return acquire(-1), say("destroy %d\n", plan); }
int cufftMakePlanMany64(int plan, int rank, int64_t* lengths, void*, int64_t, int64_t, void*, int64_t,
                        int64_t, int type, int64_t batch, size_t*) {
  say("plan %d: %d %ld:", plan, type, batch);
  for (int axis = 0; axis < rank; ++axis) say(" %ld", lengths[axis]);
  return say("%s\n", "");
}
int cufftSetStream(int plan, uintptr_t stream) { return say("stream %d %zu\n", plan, stream); }
int cufftXtExec(int plan, uint64_t source, uint64_t target, int direction) {
  return say("execute %d: %lu %lu %d\n", plan, source, target, direction);
}

}  // extern "C"
