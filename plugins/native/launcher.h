// Runs a program in one execution context. runtime/launcher.py is its Python equivalent.
#pragma once

#include <array>
#include <list>
#include <map>
#include <mutex>

#include "driver.h"

namespace fftconvert {

struct LoadedKernel {
  std::shared_ptr<Handle> module, table;
  Handle function;
};

// A program, with the kernels that execution contexts on one GPU share. Thread-safe.
class SharedProgram {
 public:
  explicit SharedProgram(std::string_view bytes) : program(bytes) {}
  std::shared_ptr<std::vector<LoadedKernel>> load(Handle context, const Binary& binary);
  const Program program;

 private:
  std::mutex mutex_;
  std::map<Handle, std::weak_ptr<std::vector<LoadedKernel>>> loaded_;
};

// Not thread-safe, like an execution context. Every failure throws an exception.
class Launcher {
 public:
  // Loads everything on the current GPU, so that a change of shape neither allocates nor waits.
  explicit Launcher(std::shared_ptr<SharedProgram> shared);
  void setShapes(const Shapes& shapes);
  void enqueue(const void* const* inputs, void* const* outputs, void* workspace, Handle stream);

 private:
  using PlanKey = std::array<int64_t, 6>;  // The type, the batch, the rank and the lengths.
  struct Plan { PlanKey key; std::shared_ptr<int> handle; };
  static constexpr size_t kMaxCachedPlans = 16;

  const Plan& getPlan(const Step& step);

  std::shared_ptr<SharedProgram> shared_;
  const Program& program_;
  Handle context_;
  int processors_ = 0;
  const Binary* binary_;
  std::shared_ptr<std::vector<LoadedKernel>> kernels_;
  const Variant* variant_ = nullptr;
  Values values_;
  std::vector<uint64_t> buffers_, arguments_;
  std::vector<void*> argumentAddresses_;
  std::vector<std::shared_ptr<Handle>> ownWorkspaces_;
  int64_t ownBytes_;
  std::list<Plan> recentPlans_;
  std::map<PlanKey, std::shared_ptr<int>> capturedPlans_;
};

// Writes a line to standard error, and keeps it for fftconvert_take_error.
void reportFailure(const char* node, const char* reason) noexcept;

// For noexcept callers. Returns 0, or reports the exception of `action` and returns -1.
template <class Action> int catchErrors(const std::string& node, Action action) noexcept {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    reportFailure(node.c_str(), error.what());
    return -1;
  }
}

}  // namespace fftconvert

// Returns the last plugin error on this thread, or null. The text is valid until the next error.
extern "C" __attribute__((visibility("default"))) const char* fftconvert_take_error();
