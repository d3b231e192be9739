// All that TensorRT's headers need of CUDA, so that the adapter compiles without the toolkit.
#pragma once

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
