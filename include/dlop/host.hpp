// host.h for C++17: ownership by destructors, and errors as exceptions. Its contracts hold here.
#ifndef DLOP_HOST_HPP_
#define DLOP_HOST_HPP_

#include <dlop/host.h>

#include <initializer_list>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace dlop::host {

class Error : public std::runtime_error {
 public:
  Error(DlopStatus status, const char* message) : std::runtime_error(message), status_(status) {}
  DlopStatus status() const { return status_; }

 private:
  DlopStatus status_;
};

// Throws what a function of host.h returned, if it is an error.
inline void check(DlopError* error) {
  if (error == nullptr) return;
  const std::unique_ptr<DlopError, decltype(&dlop_error_free)> owned(error, dlop_error_free);
  throw Error(dlop_error_status(error), dlop_error_message(error));
}

inline const DlopLibrary& load(const std::string& path, uint32_t flags = 0) {
  const DlopLibrary* library = nullptr;
  check(dlop_load(path.c_str(), flags, &library));
  return *library;
}

inline const DlopOp& find_op(const DlopLibrary& library, const std::string& name) {
  const DlopOp* op = nullptr;
  check(dlop_find_op(&library, name.c_str(), &op));
  return *op;
}

// By "library.op".
inline const DlopOp& find_op(const std::string& name) {
  const DlopOp* op = nullptr;
  check(dlop_find_op(nullptr, name.c_str(), &op));
  return *op;
}

// A dense argument. It borrows the shape, strides and data of `dl`.
inline DlopTensor tensor(const DLTensor& dl, uint32_t flags = 0) {
  return {sizeof(DlopTensor), dl, DLOP_FORMAT_DENSE, flags, nullptr, nullptr, nullptr, 0, 0};
}

// An attribute from a bool, a number, a C string, a DLDataType, or a vector of int64_t, double or C
// strings. It borrows strings and vectors.
template <typename Value>
DlopAttr attr(const char* name, const Value& value) {
  DlopAttr made{name, DLOP_ATTR_INT, 0, {}};
  if constexpr (std::is_integral_v<Value>) {
    made.type = std::is_same_v<Value, bool> ? DLOP_ATTR_BOOL : DLOP_ATTR_INT;
    made.as.i = static_cast<int64_t>(value);
  } else if constexpr (std::is_floating_point_v<Value>) {
    made.type = DLOP_ATTR_FLOAT;
    made.as.f = value;
  } else if constexpr (std::is_convertible_v<const Value&, const char*>) {
    made.type = DLOP_ATTR_STRING;
    made.as.string = value;
  } else if constexpr (std::is_same_v<Value, DLDataType>) {
    made.type = DLOP_ATTR_DTYPE;
    made.as.dtype = value;
  } else if constexpr (std::is_same_v<Value, std::vector<int64_t>>) {
    made = {name, DLOP_ATTR_INTS, static_cast<int32_t>(value.size()), {}};
    made.as.ints = value.data();
  } else if constexpr (std::is_same_v<Value, std::vector<double>>) {
    made = {name, DLOP_ATTR_FLOATS, static_cast<int32_t>(value.size()), {}};
    made.as.floats = value.data();
  } else {
    static_assert(std::is_same_v<Value, std::vector<const char*>>, "no attribute has this type");
    made = {name, DLOP_ATTR_STRINGS, static_cast<int32_t>(value.size()), {}};
    made.as.strings = value.data();
  }
  return made;
}

// An optional attribute, which is None for std::nullopt.
inline DlopAttr attr(const char* name, std::nullopt_t /*none*/) { return {name, 0, 0, {}}; }
template <typename Value>
DlopAttr attr(const char* name, const std::optional<Value>& value) {
  return value ? attr(name, *value) : attr(name, std::nullopt);
}

namespace detail {

// Borrows a braced list or a vector, for the length of one function call.
template <typename Item>
class List {
 public:
  List() = default;
  List(const std::initializer_list<Item>& items) : List(items.begin(), items.size()) {}
  List(const std::vector<Item>& items) : List(items.data(), items.size()) {}

  const Item* data() const { return data_; }
  int32_t size() const { return size_; }

 private:
  List(const Item* items, size_t count) : data_(items), size_(static_cast<int32_t>(count)) {}

  const Item* data_ = nullptr;
  int32_t size_ = 0;
};

}  // namespace detail

class Context {
 public:
  explicit Context(const DlopServices* services = nullptr) {
    DlopContext* made = nullptr;
    check(dlop_context_create(services, &made));
    handle_.reset(made);
  }

  void set(DlopSetting setting, int64_t value) { check(dlop_context_set(get(), setting, value)); }
  void set_random_state(uint64_t seed, uint64_t offset = 0) {
    check(dlop_context_set_random_state(get(), seed, offset));
  }
  DlopRandomKey next_key(uint32_t draws) { return dlop_context_next_key(get(), draws); }
  void validate_sparse(DlopTensor& sparse, void* stream = nullptr) {
    check(dlop_validate_sparse(get(), &sparse, stream));
  }

  DlopContext* get() const { return handle_.get(); }

 private:
  std::unique_ptr<DlopContext, decltype(&dlop_context_free)> handle_{nullptr, dlop_context_free};
};

class BoundCall {
 public:
  BoundCall(const Context& context, const DlopOp& op, detail::List<DlopAttr> attrs = {}) {
    DlopBoundCall* made = nullptr;
    check(dlop_bind(context.get(), &op, attrs.data(), attrs.size(), &made));
    handle_.reset(made);
    shortcut_ = dlop_shortcut(made);
  }
  BoundCall(BoundCall&& other) noexcept { *this = std::move(other); }
  BoundCall& operator=(BoundCall&& other) noexcept {
    handle_ = std::move(other.handle_);
    shortcut_ = std::exchange(other.shortcut_, &kNoShortcut);
    return *this;
  }

  void rebind(detail::List<DlopAttr> attrs) { check(dlop_rebind(get(), attrs.data(), attrs.size())); }
  void allow_any_order(bool allowed = true) { check(dlop_allow_any_order(get(), allowed)); }

  void run(const DlopArguments& arguments) { check(dlop_run(get(), &arguments)); }
  // With every output given.
  void run(detail::List<const DlopTensor*> inputs, detail::List<const DlopTensor*> outputs,
           void* stream = nullptr) {
    run({sizeof(DlopArguments), inputs.data(), outputs.data(), inputs.size(), outputs.size(), 0, nullptr,
         nullptr, stream, nullptr});
  }
  void run_again(detail::List<void*> data, void* stream = nullptr) {
    check(dlop_run_again(get(), data.data(), stream));
  }
  // The same for a braced list, inline.
  template <size_t N>
  void run_again(void* const (&data)[N], void* stream = nullptr) {
    const DlopShortcut& shortcut = *shortcut_;
    if (N > std::size(shortcut.tensors) || __builtin_expect(shortcut.num_tensors != int32_t{N}, 0)) {
      void* copy[N];  // so that `data` can stay in registers
      for (size_t i = 0; i < N; ++i) copy[i] = data[i];
      return check(dlop_run_again(get(), copy, stream));
    }
    for (size_t i = 0; i < N; ++i) shortcut.tensors[i]->dl.data = data[i];
    DlopStatus status = DLOP_OK;
    try {
      status = shortcut.compute(shortcut.call);
    } catch (...) {
      status = DLOP_FAILED;  // no plugin may throw
    }
    if (__builtin_expect((status | shortcut.unfinished) != 0, 0)) check(shortcut.finish(get(), status));
  }
  void run_backward(const DlopArguments& forward, const DlopArguments& gradients) {
    check(dlop_run_backward(get(), &forward, &gradients));
  }
  const DlopResult& result() { return *dlop_result(get()); }

  const DlopInferred& infer(detail::List<DlopShape> inputs, int32_t num_symbols = 0) {
    const DlopInferred* inferred = nullptr;
    check(dlop_infer(get(), inputs.data(), inputs.size(), num_symbols, &inferred));
    return *inferred;
  }

  DlopBoundCall* get() const { return handle_.get(); }

 private:
  static constexpr DlopShortcut kNoShortcut{sizeof(DlopShortcut), -1, 0, {}, nullptr, nullptr, nullptr};

  std::unique_ptr<DlopBoundCall, decltype(&dlop_bound_call_free)> handle_{nullptr, dlop_bound_call_free};
  const DlopShortcut* shortcut_ = &kNoShortcut;
};

class Pipeline {
 public:
  Pipeline(const Context& context, detail::List<DlopStage> stages, uint32_t flags = 0) {
    DlopPipeline* made = nullptr;
    check(dlop_pipeline_create(context.get(), stages.data(), stages.size(), flags, &made));
    handle_.reset(made);
  }

  void rebind(int32_t stage, detail::List<DlopAttr> attrs) {
    check(dlop_pipeline_rebind(get(), stage, attrs.data(), attrs.size()));
  }

  const DlopStepResult& forward(const DlopStep& step) { return answer(dlop_pipeline_forward, &step); }
  const DlopStepResult& backward(const DlopStep& step) { return answer(dlop_pipeline_backward, &step); }
  const DlopPlan& plan(const DlopStep* step = nullptr) { return answer(dlop_pipeline_plan, step); }

  DlopPipeline* get() const { return handle_.get(); }

 private:
  template <typename Answer>
  const Answer& answer(DlopError* (*ask)(DlopPipeline*, const DlopStep*, const Answer**),
                       const DlopStep* step) {
    const Answer* given = nullptr;
    check(ask(get(), step, &given));
    return *given;
  }

  std::unique_ptr<DlopPipeline, decltype(&dlop_pipeline_free)> handle_{nullptr, dlop_pipeline_free};
};

}  // namespace dlop::host

#endif  // DLOP_HOST_HPP_
