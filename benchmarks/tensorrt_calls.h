// Makes TensorRT's calls on the plugin library, in its order, for a node that native_harness.py wrote.
#pragma once

#include <NvInferRuntime.h>

#include <fstream>
#include <iostream>
#include <sstream>

#include "driver.h"

using namespace nvinfer1;
using fftconvert::Call, fftconvert::getDriver, fftconvert::Error, fftconvert::Handle;

inline void require(bool condition, const std::string& message) {
  if (!condition) throw Error(message);
}

inline std::string readFile(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

inline void useFirstGpu() {
  Handle context;
  getDriver().init(0);
  getDriver().retainPrimary(&context, 0);
  getDriver().pushContext(context);
}

// One set of shapes: the inputs, then the outputs.
struct Case {
  std::vector<PluginTensorDesc> tensors;
  std::vector<size_t> bytes;
};

struct Node {
  // Runs the build phase and, as an engine does, keeps only the serialized fields.
  Node(const std::string& library, const std::string& directory) : directory(directory) {
    void* handle = fftconvert::openLibrary({library.c_str()});
    int32_t count = 0;
    using GetCreators = IPluginCreatorV3One* const* (*)(int32_t&);
    creator = reinterpret_cast<GetCreators>(dlsym(handle, "getCreators"))(count)[0];
    readCases();
    const std::unique_ptr<IPluginV3> parsed(create(readFile(directory + "/program"), TensorRTPhase::kBUILD));
    const std::unique_ptr<IPluginV3> built(parsed->clone());
    auto* build = static_cast<IPluginV3OneBuild*>(built->getCapabilityInterface(PluginCapabilityType::kBUILD));
    for (int index = 0; index < inputs + outputs; ++index)
      require(build->supportsFormatCombination(index, profile.data(), inputs, outputs), "format refused");
    require(!build->configurePlugin(profile.data(), inputs, &profile[inputs], outputs), "configurePlugin");
    workspaceBytes = build->getWorkspaceSize(profile.data(), inputs, &profile[inputs], outputs);
    const PluginField& field = runtime(*built)->getFieldsToSerialize()->fields[0];
    serialized.assign(static_cast<const char*>(field.data), field.length);
  }

  IPluginV3* create(const std::string& program, TensorRTPhase phase) const {
    const PluginField field("program", program.data(), PluginFieldType::kINT8, program.size());
    const PluginFieldCollection fields{1, &field};
    IPluginV3* plugin = creator->createPlugin("node", &fields, phase);
    require(plugin, "createPlugin");
    return plugin;
  }

  std::unique_ptr<IPluginV3> deserialize() const {
    return std::unique_ptr<IPluginV3>(create(serialized, TensorRTPhase::kRUNTIME));
  }

  static IPluginV3OneRuntime* runtime(IPluginV3& plugin) {
    return static_cast<IPluginV3OneRuntime*>(plugin.getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  }

  std::string directory, serialized;
  IPluginCreatorV3One* creator;
  std::vector<Case> cases;
  std::vector<DynamicPluginTensorDesc> profile;
  std::vector<size_t> maxBytes;
  size_t workspaceBytes;
  int inputs, outputs;

 private:
  // After the counts of inputs and outputs, a line is a case: the type, the bytes, the rank and the extents of each tensor.
  void readCases() {
    std::ifstream file(directory + "/cases");
    file >> inputs >> outputs >> std::ws;
    for (std::string line; std::getline(file, line);) {
      std::istringstream tokens(line);
      Case& shapes = cases.emplace_back();
      for (size_t type, i = 0; tokens >> type; ++i) {
        auto& tensor = shapes.tensors.emplace_back(PluginTensorDesc{{}, DataType(type), TensorFormat::kLINEAR, 1});
        tokens >> shapes.bytes.emplace_back() >> tensor.dims.nbDims;
        for (int axis = 0; axis < tensor.dims.nbDims; ++axis) tokens >> tensor.dims.d[axis];
        if (i == profile.size()) profile.push_back({tensor, tensor.dims, tensor.dims, tensor.dims}), maxBytes.push_back(0);
        maxBytes[i] = std::max(maxBytes[i], shapes.bytes[i]);
        for (int axis = 0; axis < tensor.dims.nbDims; ++axis) {
          profile[i].min.d[axis] = std::min(profile[i].min.d[axis], tensor.dims.d[axis]);
          profile[i].max.d[axis] = std::max(profile[i].max.d[axis], tensor.dims.d[axis]);
        }
      }
    }
  }
};

// What TensorRT owns for an execution context: memory, and here a stream.
struct Memory {
  explicit Memory(const Node& node) : inputs(node.inputs), outputs(node.outputs) {
    const fftconvert::RelaxedCaptureMode relaxed;
    for (const size_t bytes : node.maxBytes) getDriver().allocate(&tensors.emplace_back(), bytes + 1);
    if (node.workspaceBytes) getDriver().allocate(&workspace, node.workspaceBytes);
    getDriver().createStream(&stream, fftconvert::Driver::kNonBlocking);
  }
  const int inputs, outputs;
  std::vector<Handle> tensors;
  Handle workspace = nullptr, stream;
};

struct Context {
  Context(IPluginV3& deserialized, const Memory& memory)
      : plugin(Node::runtime(deserialized)->attachToContext(nullptr)), memory(memory) {
    require(bool(plugin), "attachToContext");
    runtime = Node::runtime(*plugin);
    require(!runtime->setTactic(0), "setTactic");
  }

  void enqueue(const Case& shapes) {
    const auto *in = shapes.tensors.data(), *out = in + memory.inputs;
    if (runtime->onShapeChange(in, memory.inputs, out, memory.outputs)) throw Error("onShapeChange");
    if (runtime->enqueue(in, out, memory.tensors.data(), &memory.tensors[memory.inputs], memory.workspace,
                         cudaStream_t(memory.stream)))
      throw Error("enqueue");
  }

  std::unique_ptr<IPluginV3> plugin;
  IPluginV3OneRuntime* runtime;
  const Memory& memory;
};
