#include "registration.h"

#include <dlfcn.h>

#include <cstring>
#include <vector>

namespace fftconvert {
namespace {

using nvinfer1::IPluginCreatorInterface;
using nvinfer1::IPluginCreatorV3One;

constexpr const char* kTensorRtLibraries[] = {"libnvinfer.so.11", "libnvinfer.so.10", "libtensorrt_rtx.so.1",
                                              "libnvinfer_lean.so.11", "libnvinfer_lean.so.10"};

// Indices in the virtual table of IPluginRegistry. TensorRT 11 removed four earlier methods, so
// the layout in the headers that this file is compiled with may not be that of the process.
struct RegistryLayout { int registerCreator, getAllCreators, deregisterCreator; };
constexpr RegistryLayout kLayout10{12, 13, 15}, kLayout11{8, 9, 11};

struct Registry {
  void* object;
  RegistryLayout layout;

  template <class Result, class... Arguments> Result callMethod(int index, Arguments... arguments) const {
    void* const* table = *static_cast<void* const* const*>(object);
    return reinterpret_cast<Result (*)(void*, Arguments...)>(table[index])(object, arguments...);
  }

  // Returns the registered creator with the identity of `creator`, or null. IPluginRegistry::getCreator
  // would log an error in the latter case.
  IPluginCreatorInterface* findCreator(const IPluginCreatorV3One& creator) const {
    int32_t count = 0;
    const auto creators = callMethod<IPluginCreatorInterface* const*>(layout.getAllCreators, &count);
    for (int32_t i = 0; creators && i < count; ++i) {
      if (std::strcmp(creators[i]->getInterfaceInfo().kind, creator.getInterfaceInfo().kind)) continue;
      const auto* other = static_cast<IPluginCreatorV3One*>(creators[i]);
      if (!std::strcmp(other->getPluginName(), creator.getPluginName()) &&
          !std::strcmp(other->getPluginVersion(), creator.getPluginVersion()) &&
          !std::strcmp(other->getPluginNamespace(), creator.getPluginNamespace()))
        return creators[i];
    }
    return nullptr;
  }
};

template <class Result> Result callExported(void* library, const char* name) {
  const auto function = reinterpret_cast<Result (*)()>(dlsym(library, name));
  return function ? function() : Result{};
}

// Returns each TensorRT in the process. If there is none yet, as under LD_PRELOAD, one is opened.
std::vector<void*> openTensorRtLibraries() {
  std::vector<void*> libraries;
  for (const char* name : kTensorRtLibraries)
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) libraries.push_back(library);
  for (const char* name : kTensorRtLibraries)
    if (void* library = libraries.empty() ? dlopen(name, RTLD_LAZY) : nullptr) libraries.push_back(library);
  return libraries;
}

// TensorRT-RTX has the major version 1, and takes plugins from 1.7 on.
std::vector<Registry> listRegistries() {
  std::vector<Registry> registries;
  for (void* library : openTensorRtLibraries()) {
    const int32_t major = callExported<int32_t>(library, "getInferLibMajorVersion");
    if (major == 1 && callExported<int32_t>(library, "getInferLibMinorVersion") < 7) continue;
    if (void* object = callExported<void*>(library, "getPluginRegistry"))
      registries.push_back({object, major == 10 ? kLayout10 : kLayout11});
  }
  return registries;
}

}  // namespace

// Each package has its own copy of this library, and the first copy serves them all.
void registerGlobally(IPluginCreatorV3One& creator) noexcept {
  IPluginCreatorInterface* const base = &creator;
  for (const Registry& registry : listRegistries())
    if (!registry.findCreator(creator))
      registry.callMethod<bool>(registry.layout.registerCreator, base, creator.getPluginNamespace());
}

void deregisterGlobally(IPluginCreatorV3One& creator) noexcept {
  IPluginCreatorInterface* const base = &creator;
  for (const Registry& registry : listRegistries())
    if (registry.findCreator(creator) == base) registry.callMethod<bool>(registry.layout.deregisterCreator, base);
}

}  // namespace fftconvert
