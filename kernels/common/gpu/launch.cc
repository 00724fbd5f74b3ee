#include "kernels/common/gpu/launch.h"

#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/common/gpu/driver.h"

namespace pmo {

class StreamAccess {
 public:
  static CUstream Open(GpuStream stream) { return static_cast<CUstream>(stream.handle_); }
};

}  // namespace pmo

namespace pmo::gpu {
namespace {

using Pointers = ParameterValues::Pointers;

// Where launches go.
struct Target {
  CUstream stream;
  bool overlap;  // whether a kernel may start while the one before it drains
};

void LaunchNow(const KernelLaunch& launch, ParameterValues& parameters, Target target) {
  const auto& [name, function, grid, block, shared_bytes, residence] = launch;
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (target.overlap) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (residence == Residence::kAllAtOnce) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attributes[count++].value.cooperative = 1;
  }
  const CUlaunchConfig config{grid.x,  grid.y,       grid.z,        block.x,    block.y,
                              block.z, shared_bytes, target.stream, attributes, count};
  Pointers pointers;
  CheckDriver(
      PMO_DRIVER(cuLaunchKernelEx)(&config, static_cast<CUfunction>(function), parameters.List(pointers), nullptr),
      "launching", name);
}

// The launches [begin, end) of a chain run beside those in [end, join).
struct Branch {
  int begin = 0, end = 0, join = 0;

  bool exists() const { return begin < end && end < join; }
  // The launch that this one waits for, or -1 for the stream's earlier work. `join` also waits for end - 1.
  int Before(int place) const { return (exists() && place == end ? begin : place) - 1; }
  bool JoinsAt(int place) const { return exists() && place == join; }
};

// Launches that are held back.
struct Chain {
  static constexpr int kMaxLength = 28;  // enough for a whole block with adapters, unless it expands its weights

  int length = 0;
  Branch branch;
  Target target;
  KernelLaunch launches[kMaxLength];
  ParameterValues parameters[kMaxLength];
};

thread_local Chain* open_chain = nullptr;

#if CUDA_VERSION >= 12030  // from which a graph's kernels can overlap

// A graph of certain kernels. Each run gives them new grids and parameters, which leaves earlier runs as they were.
class ChainGraph {
 public:
  ~ChainGraph() { Destroy(); }

  // False if the driver could not make the graph, as when memory is full.
  bool Run(Chain& chain) {
    const std::lock_guard lock(running_);
    if (!ready_ && !Make(chain)) return false;
    for (int place = 0; place < chain.length; ++place) {
      Pointers pointers;
      const CUDA_KERNEL_NODE_PARAMS node = Node(chain, place, pointers);
      CheckDriver(PMO_DRIVER(cuGraphExecKernelNodeSetParams)(ready_, nodes_[place], &node), "launching",
                  chain.launches[place].name);
    }
    CheckDriver(PMO_DRIVER(cuGraphLaunch)(ready_, chain.target.stream), "launching", "a graph");
    return true;
  }

 private:
  static CUDA_KERNEL_NODE_PARAMS Node(Chain& chain, int place, Pointers& pointers) {
    const auto& [name, function, grid, block, shared_bytes, _] = chain.launches[place];
    return {static_cast<CUfunction>(function),     grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes,
            chain.parameters[place].List(pointers)};
  }

  // Not by capturing a stream, during which no other thread could synchronise the device.
  bool Make(Chain& chain) {
    CUgraphEdgeData edge{};
    if (chain.target.overlap) {
      edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
      edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    }
    CUresult failure = PMO_DRIVER(cuGraphCreate)(&graph_, 0);
    for (int place = 0; place < chain.length && !failure; ++place) {
      Pointers pointers;
      const CUDA_KERNEL_NODE_PARAMS node = Node(chain, place, pointers);
      CUgraphNode* const added = nodes_ + place;
      failure = PMO_DRIVER(cuGraphAddKernelNode)(added, graph_, nullptr, 0, &node);
      for (const int before : {chain.branch.Before(place), chain.branch.JoinsAt(place) ? chain.branch.end - 1 : -1}) {
        if (!failure && before >= 0) {
          failure = PMO_DRIVER(cuGraphAddDependencies_v2)(graph_, nodes_ + before, added, &edge, 1);
        }
      }
    }
    if (!failure) failure = PMO_DRIVER(cuGraphInstantiateWithFlags)(&ready_, graph_, 0);
    if (failure) Destroy();
    return !failure;
  }

  void Destroy() {
    if (ready_) PMO_DRIVER(cuGraphExecDestroy)(std::exchange(ready_, nullptr));  // it lasts until its runs end
    if (graph_) PMO_DRIVER(cuGraphDestroy)(std::exchange(graph_, nullptr));
  }

  std::mutex running_;
  CUgraph graph_ = nullptr;
  CUgraphExec ready_ = nullptr;
  CUgraphNode nodes_[Chain::kMaxLength];
};

// Each stream has its own graphs, since the runs of one graph wait for each other.
std::shared_ptr<ChainGraph> GraphFor(const Chain& chain) {
  constexpr size_t kMaxGraphs = 256;  // a model needs a dozen, but streams may come and go
  const auto [begin, end, join] = chain.branch;
  std::pair<std::array<void*, 1 + Chain::kMaxLength>, std::array<int, 3>> key{{chain.target.stream},
                                                                              {begin, end, join}};
  for (int place = 0; place < chain.length; ++place) key.first[1 + place] = chain.launches[place].function;
  static std::mutex finding;
  static auto& graphs = *new std::map<decltype(key), std::shared_ptr<ChainGraph>>;  // the driver may be gone at exit
  const std::lock_guard lock(finding);
  if (const auto found = graphs.find(key); found != graphs.end()) return found->second;
  if (graphs.size() == kMaxGraphs) graphs.clear();
  return graphs[key] = std::make_shared<ChainGraph>();
}

// What a capturing stream's next node will wait for.
struct CaptureTail {
  std::vector<CUgraphNode> nodes;
  std::vector<CUgraphEdgeData> edges;

  CaptureTail() = default;
  explicit CaptureTail(CUstream stream) {
    CUstreamCaptureStatus status;
    const CUgraphNode* first_node;
    const CUgraphEdgeData* first_edge;
    size_t count;
    CheckDriver(
        PMO_DRIVER(cuStreamGetCaptureInfo_v3)(stream, &status, nullptr, nullptr, &first_node, &first_edge, &count),
        "capturing", "a branch");
    nodes.assign(first_node, first_node + count);
    if (first_edge) edges.assign(first_edge, first_edge + count);
  }

  void GiveTo(CUstream stream, CUstreamUpdateCaptureDependencies_flags how) {
    CheckDriver(PMO_DRIVER(cuStreamUpdateCaptureDependencies_v2)(stream, nodes.data(), edges.data(), nodes.size(), how),
                "capturing", "a branch");
  }
};

// Into the caller's graph.
void CaptureWithBranch(Chain& chain) {
  const CUstream stream = chain.target.stream;
  CaptureTail trunk, branch;
  for (int place = 0; place < chain.length; ++place) {
    if (place == chain.branch.begin) trunk = CaptureTail(stream);
    if (place == chain.branch.end)
      branch = CaptureTail(stream), trunk.GiveTo(stream, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
    if (place == chain.branch.join) branch.GiveTo(stream, CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
    LaunchNow(chain.launches[place], chain.parameters[place], chain.target);
  }
}

bool RunAsGraph(Chain& chain) {
  // A driver before CUDA 12.3's runs this build, but cannot let a graph's kernels overlap.
  static const bool driver_can = FindInDriver("cuGraphAddDependencies_v2");
  CUstreamCaptureStatus status;
  if (!driver_can || chain.length < 2 || PMO_DRIVER(cuStreamIsCapturing)(chain.target.stream, &status)) return false;
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE && chain.branch.exists()) return CaptureWithBranch(chain), true;
  return status == CU_STREAM_CAPTURE_STATUS_NONE && GraphFor(chain)->Run(chain);
}

#else

bool RunAsGraph(Chain&) { return false; }

#endif

void Flush(Chain& chain) {
  if (chain.branch.join == chain.length) chain.branch = {};  // no launch is there to join it
  if (!RunAsGraph(chain)) {
    for (int place = 0; place < chain.length; ++place) {
      LaunchNow(chain.launches[place], chain.parameters[place], chain.target);
    }
  }
  chain.length = 0, chain.branch = {};
}

}  // namespace

ParameterValues& ParameterValues::operator=(const ParameterValues& other) {
  count_ = other.count_, used_ = other.used_;
  std::memcpy(offsets_, other.offsets_, count_ * sizeof(*offsets_));
  std::memcpy(bytes_, other.bytes_, used_);
  return *this;
}

void** ParameterValues::List(Pointers& pointers) {
  for (int place = 0; place < count_; ++place) pointers[place] = bytes_ + offsets_[place];
  return pointers.data();
}

void ParameterValues::ThrowFull() { throw std::logic_error("a kernel has more parameters than ParameterValues holds"); }

void Submit(const KernelLaunch& launch, ParameterValues& parameters, const Device& device) {
  if (launch.grid.x == 0 || launch.grid.y == 0 || launch.grid.z == 0) return;
  const Target target{StreamAccess::Open(device.stream), PropertiesOf(device).arch >= 90};
  const bool alone = launch.residence == Residence::kAllAtOnce;  // which a ChainGraph's nodes would not say
  if (open_chain && alone) Flush(*open_chain);
  if (!open_chain || alone) return LaunchNow(launch, parameters, target);
  Chain& chain = *open_chain;
  if (chain.length == Chain::kMaxLength || (chain.length && chain.target.stream != target.stream)) Flush(chain);
  chain.target = target;
  chain.launches[chain.length] = launch;
  chain.parameters[chain.length++] = parameters;
}

void LaunchTogether(const std::function<void()>& body) {
  if (open_chain) return body();  // whose launches join those held already
  Chain chain;
  open_chain = &chain;
  const struct Closing {
    ~Closing() { open_chain = nullptr; }
  } even_if_it_throws;
  body();
  Flush(chain);
}

void Aside(const std::function<void()>& body) {
  if (!open_chain) return body();
  open_chain->branch = {open_chain->length};
  body();
  open_chain->branch.end = open_chain->length;
}

void JoinAside() {
  if (open_chain && !open_chain->branch.join) open_chain->branch.join = open_chain->length;
}

void* AfterHeldLaunches(GpuStream stream) {
  if (open_chain) Flush(*open_chain);
  return StreamAccess::Open(stream);
}

}  // namespace pmo::gpu
