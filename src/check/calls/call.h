// A call's shapes and attributes, and the notation for them that samples, --call and findings share.
#pragma once

#include "check/base/tensor.h"
#include "registry/signature.h"

namespace dlop::impl::check {

// Each tensor takes megabytes of addresses for its guards.
inline constexpr int64_t kMostInList = 1000;

// A value that is no list has one item.
struct Attr {
  Dims ints;
  std::vector<double> floats;
  std::vector<std::string> strings;
  DLDataType dtype{};
  bool none = false;

  static Attr from(const DlopAttr& given);
  bool operator==(const Attr&) const = default;
};

// Attributes as the host takes them. It borrows from both arguments.
class AttrList {
 public:
  AttrList(const Signature& signature, const std::vector<Attr>& attrs);
  const std::vector<DlopAttr>& get() const { return list_; }

 private:
  std::vector<DlopAttr> list_;
  std::vector<std::vector<const char*>> strings_;
};

struct Shape {
  DLDataType dtype{};
  Dims dims;
  std::vector<double> values;  // if they are given
  int64_t stored = -1;         // how many entries or rows a sparse tensor has, if that is given
};

struct Call {
  std::vector<std::optional<Shape>> inputs;  // variadic ones spread out
  std::vector<Attr> attrs;

  // These borrow from `inputs`.
  std::vector<DlopShape> shapes() const;
};

// What some text says of a call. The rest is left to the checker.
struct PartialCall {
  explicit PartialCall(const Signature& signature);

  std::vector<std::vector<Shape>> inputs;  // for each param; a dtype has no bits if it is left out
  std::optional<int64_t> length;           // of the lists
  std::vector<std::optional<Attr>> attrs;
  std::vector<std::optional<DLDataType>> types;  // for each type variable
  std::vector<std::optional<Dims>> sizes;        // for each variable, and then for `...`
  bool by_user = false;                          // by a user, who expects defaults for the rest

  bool has_inputs() const;
  bool has_values() const;
};

// "x: f32[2, 3], k = 2"
std::string spell(const Signature& signature, const Call& call);
// Refuses text that is malformed, or is not about this signature.
PartialCall parse_call(const Signature& signature, const std::string& source);

// The part of the lexer's or the parser's message that is not about signatures.
std::string_view syntax_message(const std::exception& error);

}  // namespace dlop::impl::check
