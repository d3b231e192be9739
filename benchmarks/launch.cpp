// Host time through the plugin library, as JSON: launch LIBRARY NODE_DIRECTORY. See launch.py.
#include <algorithm>
#include <chrono>

#include "tensorrt_calls.h"

constexpr const char* kEmptyKernel = ".version 7.0\n.target sm_75\n.address_size 64\n.entry empty() { ret; }";
constexpr int kCalls = 100;  // Few enough that the driver's queue never fills.

template <class Action> double timeMicroseconds(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

template <class Action> double timeMedianCall(int rounds, Handle stream, Action action) {
  std::vector<double> times;
  for (int round = 0; round < rounds; ++round) {
    times.push_back(timeMicroseconds([&] { for (int i = 0; i < kCalls; ++i) action(round * kCalls + i); }));
    getDriver().synchronize(stream);
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2] / kCalls;
}

int main(int, char** arguments) {
  useFirstGpu();
  const Node node(arguments[1], arguments[2]);
  const Memory memory(node);
  std::unique_ptr<Context> context;
  const double first = timeMicroseconds([&] {
    context = std::make_unique<Context>(*node.deserialize(), memory);
    context->enqueue(node.cases[0]);
    getDriver().synchronize(memory.stream);
  });
  const int rounds = node.cases.size() / kCalls;
  const double changed = timeMedianCall(rounds, memory.stream, [&](int i) { context->enqueue(node.cases[i]); });
  const double same = timeMedianCall(rounds, memory.stream, [&](int) { context->enqueue(node.cases[0]); });
  Handle module, empty;
  getDriver().loadModule(&module, kEmptyKernel);
  getDriver().function(&empty, module, "empty");
  const double emptyLaunch = timeMedianCall(20, memory.stream, [&](int) {
    getDriver().launch(empty, 1, 1, 1, 32, 1, 1, 0, memory.stream, nullptr, nullptr);
  });
  std::cout << "{\"first_call_ms\": " << first / 1000 << ", \"new_shape_us\": " << changed
            << ", \"same_shape_us\": " << same << ", \"bare_launch_us\": " << emptyLaunch << "}\n";
}
