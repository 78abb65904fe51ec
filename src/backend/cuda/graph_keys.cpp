// A captured random op gets two more nodes. One runs on the CPU and puts the next key in pinned memory, and
// the other copies it to the device.
#include "backend/cuda/graph_keys.h"

#include <vector>

#include "backend/cuda/per_device.h"

namespace dlop::impl::cuda {
namespace {

struct Place {
  KeyWords* pinned;
  KeyWords* on_device;
};

// A graph's destructor may not call CUDA, so places are used again and never freed.
class Places {
 public:
  Place take() {
    const std::scoped_lock lock(mutex_);
    if (free_.empty()) grow();
    const Place place = free_.back();
    free_.pop_back();
    return place;
  }

  void give_back(Place place) {
    const std::scoped_lock lock(mutex_);
    free_.push_back(place);
  }

 private:
  void grow() {
    constexpr size_t kMore = 256;
    free_.reserve(made_ += kMore);
    void* pinned = nullptr;
    void* on_device = nullptr;
    const RelaxedCapture relaxed;
    check(cudaMallocHost(&pinned, kMore * sizeof(KeyWords)), "allocate pinned memory");
    check(cudaMalloc(&on_device, kMore * sizeof(KeyWords)), "allocate memory");
    for (size_t i = 0; i < kMore; ++i) {
      free_.push_back({static_cast<KeyWords*>(pinned) + i, static_cast<KeyWords*>(on_device) + i});
    }
  }

  std::mutex mutex_;
  std::vector<Place> free_;
  size_t made_ = 0;
};

// It belongs to the graph.
struct RecordedKey {
  RecordedKey(Places& all, KeySource next) : places(all), place(all.take()), source(std::move(next)) {}
  RecordedKey(const RecordedKey&) = delete;
  RecordedKey& operator=(const RecordedKey&) = delete;
  ~RecordedKey() { places.give_back(place); }

  static void draw(void* self) {
    const auto& key = *static_cast<RecordedKey*>(self);
    *key.place.pinned = key.source();
  }
  static void destroy(void* self) { delete static_cast<RecordedKey*>(self); }

  Places& places;
  Place place;
  KeySource source;
};

}  // namespace

const uint64_t* record_key(Launch& launch, KeySource source) {
  static constinit PerDevice<Places> places;
  constexpr const char* kAction = "record a random key in the graph";
  auto* stream = static_cast<cudaStream_t>(launch.stream());
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), kAction);
  if (status != cudaStreamCaptureStatusActive) check(cudaErrorStreamCaptureInvalidated, kAction);

  auto made = std::make_unique<RecordedKey>(places.get(launch.device().device_id, [] { return Places(); }),
                                            std::move(source));
  cudaUserObject_t owner = nullptr;
  check(cudaUserObjectCreate(&owner, made.get(), RecordedKey::destroy, 1, cudaUserObjectNoDestructorSync),
        kAction);
  RecordedKey* key = made.release();
  const cudaError_t retained = cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove);
  if (retained != cudaSuccess) cudaUserObjectRelease(owner);
  check(retained, kAction);

  const auto [pinned, on_device] = key->place;
  check(cudaLaunchHostFunc(stream, RecordedKey::draw, key), kAction);
  check(cudaMemcpyAsync(on_device, pinned, sizeof *pinned, cudaMemcpyHostToDevice, stream), kAction);
  return reinterpret_cast<const uint64_t*>(on_device);
}

}  // namespace dlop::impl::cuda
