// The CUDA driver and cuFFT, opened at run time. Their calls are declared here, so no SDK is needed.
#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <memory>

#include "program.h"

namespace fftconvert {

using Handle = void*;  // A context, a module, a function, a stream or device memory.

inline void* openLibrary(std::initializer_list<const char*> names) {
  for (const char* name : names)
    if (void* library = dlopen(name, RTLD_NOW)) return library;
  throw Error(std::string("cannot open ") + *names.begin() + "; add its directory to LD_LIBRARY_PATH");
}

// A call whose result is a status, 0 for success.
template <class... Arguments> class Call {
 public:
  Call(void* library, const char* name)
      : unchecked(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))), name_(name) {
    if (!unchecked) throw Error(std::string("the driver or cuFFT is too old: it lacks ") + name);
  }
  void operator()(Arguments... arguments) const {
    if (const int status = unchecked(arguments...))
      throw Error(std::string(name_) + " failed with status " + std::to_string(status));
  }
  int (*const unchecked)(Arguments...);

 private:
  const char* name_;
};

struct Driver {
  static constexpr int kProcessorCount = 16, kMajor = 75, kMinor = 76;  // Of a device.
  static constexpr int kMaxSharedBytes = 8, kNonBlocking = 1, kRelaxedCapture = 2;

  void* library = openLibrary({"libcuda.so.1"});
  Call<unsigned> init{library, "cuInit"};
  Call<int*> version{library, "cuDriverGetVersion"};
  Call<int*, int, int> deviceAttribute{library, "cuDeviceGetAttribute"};
  Call<Handle*, int> retainPrimary{library, "cuDevicePrimaryCtxRetain"};
  Call<Handle*> currentContext{library, "cuCtxGetCurrent"};
  Call<Handle> pushContext{library, "cuCtxPushCurrent_v2"};
  Call<Handle*> popContext{library, "cuCtxPopCurrent_v2"};
  Call<int*> currentDevice{library, "cuCtxGetDevice"};
  Call<int*> exchangeCaptureMode{library, "cuThreadExchangeStreamCaptureMode"};
  Call<Handle*, const void*> loadModule{library, "cuModuleLoadData"};
  Call<Handle> unloadModule{library, "cuModuleUnload"};
  Call<Handle*, Handle, const char*> function{library, "cuModuleGetFunction"};
  Call<Handle, int, int> setFunctionAttribute{library, "cuFuncSetAttribute"};
  Call<Handle*, size_t> allocate{library, "cuMemAlloc_v2"};
  Call<Handle> free{library, "cuMemFree_v2"};
  Call<Handle, const void*, size_t, Handle> upload{library, "cuMemcpyHtoDAsync_v2"};
  Call<Handle*, unsigned> createStream{library, "cuStreamCreate"};
  Call<Handle> destroyStream{library, "cuStreamDestroy_v2"};
  Call<Handle> synchronize{library, "cuStreamSynchronize"};
  Call<Handle, int*> isCapturing{library, "cuStreamIsCapturing"};
  Call<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**,
       void**> launch{library, "cuLaunchKernel"};
};

inline const Driver& getDriver() {
  static const Driver opened;
  return opened;
}

struct Cufft {
  static void* open() {
    int version = 0;
    getDriver().version(&version);
    // CUDA 13 comes with cuFFT 12, and CUDA 12 with cuFFT 11.
    if (version < 13000) return openLibrary({"libcufft.so.11"});
    return openLibrary({"libcufft.so.12", "libcufft.so.11"});
  }

  void* library = open();
  Call<int*> create{library, "cufftCreate"};
  Call<int> destroy{library, "cufftDestroy"};
  Call<int, int, int64_t*, int64_t*, int64_t, int64_t, int64_t*, int64_t, int64_t, int, int64_t,
       size_t*> makePlan{library, "cufftMakePlanMany64"};
  Call<int, Handle> setStream{library, "cufftSetStream"};
  Call<int, void*, void*, int> execute{library, "cufftXtExec"};
};

inline const Cufft& getCufft() {
  static const Cufft opened;
  return opened;
}

// Makes a context current for a scope. If that fails, the calls that need it fail too.
class ContextScope {
 public:
  explicit ContextScope(Handle context) {
    Handle current = nullptr;
    getDriver().currentContext.unchecked(&current);
    pushed_ = current != context && !getDriver().pushContext.unchecked(context);
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    Handle popped;
    if (pushed_) getDriver().popContext.unchecked(&popped);
  }

 private:
  bool pushed_;
};

// Lets this thread allocate and free memory without invalidating any graph capture.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { getDriver().exchangeCaptureMode.unchecked(&mode_); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() { getDriver().exchangeCaptureMode.unchecked(&mode_); }

 private:
  int mode_ = Driver::kRelaxedCapture;
};

// Calls `release(handle)` in `context` when the last owner is destroyed, on any thread.
template <class T> std::shared_ptr<T> makeOwner(Handle context, T handle, const Call<T>& release) {
  return {new T(handle), [context, free = release.unchecked](T* owner) {
            const ContextScope current(context);
            const RelaxedCaptureMode relaxed;
            free(*owner);
            delete owner;
          }};
}

}  // namespace fftconvert
