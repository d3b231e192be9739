// Adds a plugin creator to TensorRT's global registry, without linking to TensorRT.
#pragma once

#include <NvInferRuntime.h>

namespace fftconvert {

// Does nothing if a creator of this name is registered, or if no known TensorRT can be opened.
void registerGlobally(nvinfer1::IPluginCreatorV3One& creator) noexcept;
// Does nothing unless this very object is registered.
void deregisterGlobally(nvinfer1::IPluginCreatorV3One& creator) noexcept;

}  // namespace fftconvert
