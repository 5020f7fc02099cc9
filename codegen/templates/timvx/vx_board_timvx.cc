// Graphs that TIM-VX builds when the model is created.
#include <cstring>
#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "vx_board.h"
#include "vx_region.h"

struct vx_board_graph {
  const vx_board_region* region;
  std::unique_ptr<tvm_vx::Region> built;
  std::vector<std::vector<char>> slots;
};

// No exception may pass into C.
template <typename Step>
static int Guarded(Step step, const char* failure) {
  try {
    return !step() && vx_fail("%s", tvm_vx::Complaint().empty() ? failure : tvm_vx::Complaint().c_str());
  } catch (const std::exception& error) {
    return vx_fail("%s", error.what());
  }
}

const vx_driver* vx_board_open_driver(void) {
  tvm_vx::SetDriverFlags();
  // TIM-VX never releases its context, so the driver keeps one user for good.
  static const vx_driver* kept = nullptr;
  if (!kept) kept = vx_driver_open();
  return kept ? vx_driver_open() : nullptr;
}

int vx_board_load(const vx_driver*, const vx_board_region* region, vx_board_graph** loaded) {
  const auto build = [&] {
    vx_board_graph* graph = *loaded = new vx_board_graph{region, nullptr, {}};
    for (int slot = 0; slot < region->slots; ++slot) graph->slots.emplace_back(region->tensors[slot].bytes);
    graph->built.reset(static_cast<tvm_vx::Region*>(region->create()));
    return graph->built->Compile();
  };
  return Guarded(build, "The driver could not compile the model.");
}

void vx_board_unload(vx_board_graph* graph) { delete graph; }

int vx_board_write(vx_board_graph* graph, int slot, const void* data) {
  std::memcpy(graph->slots[slot].data(), data, graph->slots[slot].size());
  return 0;
}

int vx_board_read(vx_board_graph* graph, int slot, void* data) {
  std::memcpy(data, graph->slots[slot].data(), graph->slots[slot].size());
  return 0;
}

// TIM-VX still copies between these and its own tensors.
int vx_board_lend(vx_board_graph* graph, int slot, const void* content, void** buffer) {
  *buffer = graph->slots[slot].data();
  return vx_board_write(graph, slot, content);
}

int vx_board_pass(vx_board_graph*, int) { return 0; }

int vx_board_run(vx_board_graph* graph) {
  const auto run = [&] {
    std::vector<void*> data;
    for (auto& slot : graph->slots) data.push_back(slot.data());
    return graph->built->Run(data.data(), data.data() + graph->region->inputs);
  };
  return Guarded(run, "The driver could not run the model.");
}

int vx_board_swap(vx_board_graph* graph, int first, int second) {
  std::swap(graph->slots[first], graph->slots[second]);
  return 0;
}
