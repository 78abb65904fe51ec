#pragma once

#include <memory>
#include <string>
#include <vector>

#include "host/bound_call.h"

namespace dlop::impl {

// The ops that one bound call's kernel calls, each kept bound for its next use.
class NestedCalls {
 public:
  NestedCalls(std::shared_ptr<Context> context, const Op& caller, int depth);

  // A random op with no key of its own takes the last of the `draws_left` under the caller's `key`.
  void run(const char* name, DlopArguments arguments, const DlopAttr* attrs, int32_t num_attrs,
           DlopRandomKey key, int32_t& draws_left);

 private:
  struct Entry {
    std::string name;
    const Op* op;
    uint64_t generation;  // of the registry, when the name was looked up
    std::unique_ptr<BoundCall> call;
  };

  Entry& find(const char* name);

  std::shared_ptr<Context> context_;
  const Op& caller_;
  int depth_;
  std::vector<Entry> entries_;
};

}  // namespace dlop::impl
