#include "host/nested_calls.h"

#include "registry/registry.h"

namespace dlop::impl {
namespace {

constexpr int kMaxDepth = 64;
constexpr size_t kMostKept = 64;

}  // namespace

NestedCalls::NestedCalls(std::shared_ptr<Context> context, const Op& caller, int depth)
    : context_(std::move(context)), caller_(caller), depth_(depth) {
  if (depth > kMaxDepth) refuse("ops may call ops {} levels deep at most", kMaxDepth);
}

NestedCalls::Entry& NestedCalls::find(const char* name) {
  Registry& registry = Registry::instance();
  const uint64_t generation = registry.generation();
  auto entry = std::ranges::find_if(entries_, [&](const Entry& known) { return known.name == name; });
  if (entry != entries_.end() && entry->generation == generation) return *entry;

  const Op& op = registry.find(static_cast<const Library*>(caller_.library), name);
  if (entry == entries_.end()) {
    if (entries_.size() == kMostKept) entries_.erase(entries_.begin());
    return entries_.emplace_back(Entry{name, &op, generation});
  }
  if (entry->op != &op) entry->call.reset();
  entry->op = &op;
  entry->generation = generation;
  return *entry;
}

void NestedCalls::run(const char* name, DlopArguments arguments, const DlopAttr* attrs, int32_t num_attrs,
                      DlopRandomKey key, int32_t& draws_left) {
  Entry& entry = find(name);
  const Op& op = *entry.op;
  if (op.draws > 0 && arguments.random == nullptr) {
    if (op.draws > draws_left) {
      fail(DLOP_FAILED,
           "it calls '{}', which takes {} random draws, but has only {} left of those that it declares", name,
           op.draws, draws_left);
    }
    draws_left -= op.draws;
    key.offset += uint64_t{4} * draws_left;
    arguments.random = &key;
  }
  try {
    if (entry.call) {
      entry.call->rebind(attrs, num_attrs);
    } else {
      entry.call = std::make_unique<BoundCall>(context_, op, attrs, num_attrs,
                                               BoundCall::Options{.depth = depth_, .copy_views = true});
    }
    entry.call->run(arguments);
  } catch (...) {
    rethrow_about(op.name);
  }
}

}  // namespace dlop::impl
