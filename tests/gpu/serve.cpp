// serve LIBRARY check|sweep NODE_FOLDER...: runs nodes through the adapter. See test_library.py.
#include <thread>

#include "tensorrt_calls.h"

struct MoreCalls {
  void* library = getDriver().library;
  Call<Handle, unsigned char, size_t, Handle> fill{library, "cuMemsetD8Async"};
  Call<void*, Handle, size_t, Handle> download{library, "cuMemcpyDtoHAsync_v2"};
  Call<Handle, int> beginCapture{library, "cuStreamBeginCapture_v2"};
  Call<Handle, Handle*> endCapture{library, "cuStreamEndCapture"};
  Call<Handle*, Handle, uint64_t> instantiate{library, "cuGraphInstantiateWithFlags"};
  Call<Handle, Handle> launchGraph{library, "cuGraphLaunch"};
  Call<size_t*, size_t*> memoryInfo{library, "cuMemGetInfo_v2"};
} const cuda;

std::string path(const Node& node, size_t number, const std::string& suffix) {
  return node.directory + "/" + std::to_string(number) + "." + suffix;
}

// The outputs, end to end. They and the workspace start as NaN, so that whatever is left unwritten shows.
template <class Enqueue> std::string run(const Node& node, const Memory& memory, size_t number, Enqueue enqueue) {
  const Case& each = node.cases[number];
  for (int i = 0; i < node.inputs; ++i) {
    const std::string data = readFile(path(node, number, std::to_string(i)));
    getDriver().upload(memory.tensors[i], data.data(), data.size(), memory.stream);
    getDriver().synchronize(memory.stream);
  }
  for (size_t i = node.inputs; i < each.bytes.size(); ++i) cuda.fill(memory.tensors[i], 0xff, each.bytes[i], memory.stream);
  if (memory.workspace) cuda.fill(memory.workspace, 0xff, node.workspaceBytes, memory.stream);
  enqueue(each);
  std::string outputs;
  for (size_t i = node.inputs; i < each.bytes.size(); ++i) {
    std::string output(each.bytes[i], 0);
    cuda.download(output.data(), memory.tensors[i], output.size(), memory.stream);
    getDriver().synchronize(memory.stream);
    outputs += output;
  }
  return outputs;
}

// Writes each case's output. Eight threads, and graphs replayed after other shapes, must repeat it.
void check(const Node& node) {
  const auto deserialised = node.deserialize();
  const size_t count = node.cases.size();
  const Memory memory(node);
  Context context(*deserialised, memory);
  std::vector<std::string> outputs;
  std::vector<Handle> graphs(std::min<size_t>(count, 3));
  for (size_t number = 0; number < count; ++number) {
    outputs.push_back(run(node, memory, number, [&](auto& each) { context.enqueue(each); }));
    std::ofstream(path(node, number, "out"), std::ios::binary) << outputs.back();
    if (number >= graphs.size()) continue;
    Handle graph;
    cuda.beginCapture(memory.stream, 0);  // In this mode, a capture fails if anything allocates or waits.
    context.enqueue(node.cases[number]);
    cuda.endCapture(memory.stream, &graph);
    cuda.instantiate(&graphs[number], graph, 0);
  }
  for (size_t number = 0; number < graphs.size(); ++number) {
    const auto replay = [&](auto&) { cuda.launchGraph(graphs[number], memory.stream); };
    require(run(node, memory, number, replay) == outputs[number], node.directory + ": a graph differs");
  }
  std::vector<std::thread> threads;
  for (size_t first = 0; first < 8; ++first)
    threads.emplace_back([&, first] {
      useFirstGpu();
      const Memory own(node);
      Context mine(*deserialised, own);
      for (size_t turn = 0; turn < count; ++turn) {
        const size_t number = (first + turn) % count;
        const auto output = run(node, own, number, [&](auto& each) { mine.enqueue(each); });
        require(output == outputs[number], node.directory + ": a thread's result differs");
      }
    });
  for (auto& thread : threads) thread.join();
}

// Prints the GPU's free bytes after every hundredth case.
void sweep(const Node& node) {
  const Memory memory(node);
  Context context(*node.deserialize(), memory);
  for (size_t number = 0, free, total; number < node.cases.size(); ++number) {
    context.enqueue(node.cases[number]);
    if (number % 100 != 99) continue;
    getDriver().synchronize(memory.stream);
    cuda.memoryInfo(&free, &total);
    std::cout << free << " ";
  }
}

int main(int count, char** arguments) {
  useFirstGpu();
  for (int i = 3; i < count; ++i) (arguments[2] == std::string("check") ? check : sweep)(Node(arguments[1], arguments[i]));
}
