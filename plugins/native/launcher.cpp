#include "launcher.h"

#include <algorithm>
#include <cstdio>
#include <utility>

namespace fftconvert {

// Each engine may embed its own copy of this library. GCC gives an inline variable a symbol that is
// unique in the process, so any copy can report the failure of any other.
struct __attribute__((visibility("default"))) Failure { bool isNew; char text[1023]; };
__attribute__((visibility("default"))) inline thread_local Failure lastFailure;

namespace {

// As in the CUDA runtime, a thread that has no current context gets device 0.
Handle getCurrentContext() {
  Handle context = nullptr;
  getDriver().init(0);
  getDriver().currentContext(&context);
  if (!context) getDriver().retainPrimary(&context, 0);
  return context;
}

int getDeviceAttribute(int attribute) {
  int device = 0, value = 0;
  getDriver().currentDevice(&device);
  getDriver().deviceAttribute(&value, attribute, device);
  return value;
}

const Binary& selectBinary(const Program& program) {
  const int architecture = 10 * getDeviceAttribute(Driver::kMajor) + getDeviceAttribute(Driver::kMinor);
  int version = 0;
  getDriver().version(&version);
  for (const auto& binary : program.binaries) {
    const auto& compatibleArchitectures = binary.compatibleArchitectures;
    if (compatibleArchitectures.empty() ? architecture < binary.architecture : !std::count(compatibleArchitectures.begin(), compatibleArchitectures.end(), architecture))
      continue;
    if (version < binary.minDriverVersion)
      throw Error("the driver is too old: it must support CUDA " +
                  std::to_string(binary.minDriverVersion / 1000) + "." +
                  std::to_string(binary.minDriverVersion % 1000 / 10));
    return binary;
  }
  throw Error("the program has no code for this GPU; compile it for sm_" + std::to_string(architecture));
}

Error makeAlignmentError(const Program& program, size_t index, uint64_t address) {
  const bool isInput = index < program.inputCount;
  char message[96];
  std::snprintf(message, sizeof message, "%s %zu at address %#zx is not aligned to %zu bytes",
                isInput ? "input" : "output", isInput ? index : index - program.inputCount,
                size_t(address), program.tensors[index].alignment);
  return Error(message);
}

std::shared_ptr<Handle> allocate(Handle context, size_t bytes) {
  const RelaxedCaptureMode relaxed;
  Handle memory = nullptr;
  getDriver().allocate(&memory, std::max<size_t>(bytes, 1));
  return makeOwner(context, memory, getDriver().free);
}

LoadedKernel loadKernel(Handle context, const Program& program, const Kernel& kernel) {
  const RelaxedCaptureMode relaxed;
  const std::string& table = program.blobs[kernel.table];
  Handle module = nullptr, stream = nullptr;
  getDriver().loadModule(&module, program.blobs[kernel.image].c_str());
  LoadedKernel loaded{makeOwner(context, module, getDriver().unloadModule), nullptr, nullptr};
  getDriver().function(&loaded.function, module, "fftconvert_kernel");
  getDriver().setFunctionAttribute(loaded.function, Driver::kMaxSharedBytes, int(kernel.sharedBytes));
  loaded.table = allocate(context, table.size());
  // The default stream would wait for the application's work.
  getDriver().createStream(&stream, Driver::kNonBlocking);
  const auto destroyed = makeOwner(context, stream, getDriver().destroyStream);
  getDriver().upload(*loaded.table, table.data(), table.size(), stream);
  getDriver().synchronize(stream);
  return loaded;
}

}  // namespace

std::shared_ptr<std::vector<LoadedKernel>> SharedProgram::load(Handle context, const Binary& binary) {
  const std::lock_guard lock(mutex_);
  auto kernels = loaded_[context].lock();
  if (!kernels) {
    kernels = std::make_shared<std::vector<LoadedKernel>>();
    for (const auto& kernel : binary.kernels) kernels->push_back(loadKernel(context, program, kernel));
    loaded_[context] = kernels;
  }
  return kernels;
}

Launcher::Launcher(std::shared_ptr<SharedProgram> shared)
    : shared_(std::move(shared)),
      program_(shared_->program),
      context_(getCurrentContext()),
      values_(program_.formulas.size()),
      buffers_(program_.tensors.size() + 1),
      ownBytes_(program_.ownWorkspace) {
  const ContextScope current(context_);
  processors_ = getDeviceAttribute(Driver::kProcessorCount);
  binary_ = &selectBinary(program_);
  kernels_ = shared_->load(context_, *binary_);
  size_t maxArguments = 0;
  for (const auto& variant : binary_->variants)
    for (const auto& step : variant.steps)
      maxArguments = std::max(maxArguments, step.pointers.size() + 1 + step.scalarsOrLengths.size());
  // Every argument gets eight little-endian bytes, of which an int reads the first four.
  arguments_.resize(maxArguments);
  for (auto& argument : arguments_) argumentAddresses_.push_back(&argument);
  if (ownBytes_ >= 0) ownWorkspaces_.push_back(allocate(context_, ownBytes_));
}

// A plan owns its work area, whose size is known only on a GPU and is not monotonic in the length.
const Launcher::Plan& Launcher::getPlan(const Step& step) {
  PlanKey key{step.cufftType, values_[step.count], int64_t(step.scalarsOrLengths.size())};
  for (size_t axis = 0; axis < step.scalarsOrLengths.size(); ++axis) key[3 + axis] = values_[step.scalarsOrLengths[axis]];
  const auto matches = [&](const Plan& plan) { return plan.key == key; };
  const auto cached = std::find_if(recentPlans_.begin(), recentPlans_.end(), matches);
  if (cached != recentPlans_.end()) {
    recentPlans_.splice(recentPlans_.begin(), recentPlans_, cached);
  } else if (capturedPlans_.count(key)) {
    recentPlans_.push_front({key, capturedPlans_[key]});
  } else {
    const RelaxedCaptureMode relaxed;
    int handle = 0;
    size_t bytes = 0;
    getCufft().create(&handle);
    const Plan plan{key, makeOwner(context_, handle, getCufft().destroy)};
    getCufft().makePlan(handle, int(key[2]), &key[3], nullptr, 1, 0, nullptr, 1, 0, step.cufftType,
                     key[1], &bytes);
    recentPlans_.push_front(plan);
  }
  if (recentPlans_.size() > kMaxCachedPlans) recentPlans_.pop_back();
  return recentPlans_.front();
}

void Launcher::setShapes(const Shapes& shapes) {
  variant_ = nullptr;
  program_.evaluateChecked(shapes, processors_, values_);
  const auto& variants = binary_->variants;
  const auto selected = std::find_if(variants.begin(), variants.end(),
                                   [&](const Variant& variant) { return values_[variant.guard]; });
  if (selected == variants.end())
    throw program_.makeShapeError("the shapes are outside the program's profile", shapes);
  const ContextScope current(context_);
  for (const auto& step : selected->steps) {
    if (!values_[step.count]) continue;
    if (step.isCufft) getPlan(step);
    else if (values_[step.count] < 1 || values_[step.count] > INT32_MAX)
      throw Error("a grid of " + std::to_string(values_[step.count]) + " blocks is out of range");
  }
  if (ownBytes_ >= 0 && values_[selected->workspace] > ownBytes_) {
    // The smaller buffers are kept, since a captured graph may use their addresses.
    const auto bytes = std::max<uint64_t>(values_[selected->workspace], 2 * uint64_t(ownBytes_));
    ownWorkspaces_.push_back(allocate(context_, bytes));
    ownBytes_ = bytes;
  }
  variant_ = &*selected;
}

void Launcher::enqueue(const void* const* inputs, void* const* outputs, void* workspace, Handle stream) {
  if (!variant_) throw Error("enqueue needs a successful change of shape first");
  for (size_t i = 0; i < program_.tensors.size(); ++i) {
    buffers_[i] = uint64_t(i < program_.inputCount ? inputs[i] : outputs[i - program_.inputCount]);
    if (buffers_[i] % program_.tensors[i].alignment) throw makeAlignmentError(program_, i, buffers_[i]);
  }
  buffers_.back() = uint64_t(ownWorkspaces_.empty() ? workspace : *ownWorkspaces_.back());
  if (values_[variant_->workspace] && !buffers_.back()) throw Error("the workspace is missing");
  const ContextScope current(context_);
  for (const auto& step : variant_->steps) {
    if (!values_[step.count]) continue;
    auto argument = arguments_.begin();
    for (const auto& pointer : step.pointers)
      *argument++ = buffers_[pointer.buffer] + values_[pointer.offset];
    if (step.isCufft) {
      const Plan& plan = getPlan(step);
      int isCapturing = 0;
      getDriver().isCapturing(stream, &isCapturing);
      if (isCapturing) capturedPlans_[plan.key] = plan.handle;
      getCufft().setStream(*plan.handle, stream);
      getCufft().execute(*plan.handle, Handle(arguments_[0]), Handle(arguments_[1]), step.direction);
      continue;
    }
    const Kernel& kernel = binary_->kernels[step.kernel];
    const LoadedKernel& loaded = (*kernels_)[step.kernel];
    *argument++ = uint64_t(*loaded.table);
    for (const Slot scalar : step.scalarsOrLengths) *argument++ = values_[scalar];
    getDriver().launch(loaded.function, values_[step.count], 1, 1, kernel.threads, 1, 1,
                    kernel.sharedBytes, stream, argumentAddresses_.data(), nullptr);
  }
}

void reportFailure(const char* node, const char* reason) noexcept {
  std::snprintf(lastFailure.text, sizeof lastFailure.text, "node '%s': %s", node, reason);
  std::fprintf(stderr, "fftconvert: %s\n", lastFailure.text);
  lastFailure.isNew = true;
}

}  // namespace fftconvert

const char* fftconvert_take_error() {
  auto& failure = fftconvert::lastFailure;
  return std::exchange(failure.isNew, false) ? failure.text : nullptr;
}
