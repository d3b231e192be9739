// Drives the launcher's core by commands on standard input, as replay.py drives the Python reader.
#include <cstring>
#include <fstream>
#include <iostream>
#include <optional>
#include <random>
#include <sstream>
#include <thread>

#include "launcher.h"

using namespace fftconvert;

namespace {

std::string bytes;
std::shared_ptr<SharedProgram> shared;
std::optional<Launcher> launcher;
Shapes shapes;

void enqueue(Launcher& on, const Program& program, uintptr_t stream, uintptr_t offset = 0) {
  std::vector<void*> tensors;
  for (uintptr_t i = 1; i <= program.tensors.size(); ++i) tensors.push_back(Handle((i << 40) + offset));
  on.enqueue(tensors.data(), tensors.data() + program.inputCount, Handle(15ul << 40), Handle(stream));
}

// Mends the checksum after each mutation, or nothing would get past it.
void fuzz(int seed, int count) {
  std::mt19937_64 random(seed);
  int accepted = 0;
  for (int turn = 0; turn < count; ++turn) {
    std::string mutant = bytes;
    for (int changes = 1 + random() % 3; changes--;) {
      const size_t at = 12 + random() % (mutant.size() - 20);
      const int64_t scalarsOrLengths[] = {0, 1, -1, INT64_MIN, INT64_MAX, int64_t(random() % 64)};
      if (random() % 2) mutant[at] = random();
      else std::memcpy(&mutant[at - (at - 12) % 8], &scalarsOrLengths[random() % 6], 8);
    }
    if (random() % 16 == 0) mutant.resize(12 + random() % (mutant.size() - 12));
    const uint32_t checksum = computeCrc32(std::string_view(mutant).substr(12));
    std::memcpy(&mutant[8], &checksum, 4);
    try {
      const auto parsed = std::make_shared<SharedProgram>(mutant);
      ++accepted;
      parsed->program.getWorkspaceBytes(shapes);
      Launcher running(parsed);
      running.setShapes(shapes);
      enqueue(running, parsed->program, 0x10);
    } catch (const Error&) {
    }
  }
  std::cout << "accepted " << accepted << std::endl;
}

// Contexts made on two GPUs are used, and destroyed, by threads whose own context is another.
void threads(int count) {
  std::vector<std::thread> running;
  for (uintptr_t number = 0; number < uintptr_t(count); ++number)
    running.emplace_back([number] {
      for (int turn = 0; turn < 50; ++turn) {
        std::optional<Launcher> own;
        { const ContextScope made(Handle(1 + number % 2)); own.emplace(shared); }
        const ContextScope callers(Handle(turn % 3ul));
        own->setShapes(shapes);
        enqueue(*own, shared->program, 0x10);
        Handle after;
        getDriver().currentContext(&after);
        if (after != Handle(turn % 3ul)) abort();
      }
    });
  for (auto& thread : running) thread.join();
}

void obey(const std::string& command, std::istream& words) {
  uintptr_t a = 0, b = 0;
  if (command == "program") {
    std::string path;
    std::getline(words >> std::ws, path);
    std::ifstream file(path, std::ios::binary);
    bytes.assign(std::istreambuf_iterator<char>(file), {});
    shared = std::make_shared<SharedProgram>(bytes);
    launcher.emplace(shared);
  } else if (command == "shapes") {
    shapes.clear();
    for (Shape shape; words >> shape.rank; shapes.push_back(shape))
      for (size_t axis = 0; axis < shape.rank; ++axis) words >> shape.extents[axis];
    launcher->setShapes(shapes);
    std::cout << "workspace " << shared->program.getWorkspaceBytes(shapes) << std::endl;
  } else if (command == "close") {
    launcher.reset();
    const auto live = reinterpret_cast<long (*)()>(dlsym(getDriver().library, "fakeLiveHandles"));
    std::cout << "live " << live() << std::endl;
  } else if (words >> a >> b; command == "enqueue") {
    enqueue(*launcher, shared->program, a, b);
  } else if (command == "fuzz") {
    fuzz(a, b);
  } else {
    threads(a);
  }
}

}  // namespace

int main() {
  for (std::string line, command; std::getline(std::cin, line);) {
    std::istringstream words(line);
    words >> command;
    std::cout << "> " << command << std::endl;
    if (catchErrors("n", [&] { obey(command, words); }))
      std::cout << "error " << fftconvert_take_error() << std::endl;
    if (fftconvert_take_error()) abort();
  }
}
