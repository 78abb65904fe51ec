// Checks, at load, that a function's parameters fit its op's signature.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_FIT_HPP_
#define DLOP_PLUGIN_FIT_HPP_

#include <cstring>
#include <dlop/plugin/error.hpp>

namespace dlop::detail {

// A parameter in one word: its role, its marks, and in the low bits a DlopFormat or a DlopAttrType.
using Kind = unsigned;
inline constexpr Kind kDetail = 0xf;
inline constexpr Kind kMutable = 0x10, kDynamic = 0x20, kOptional = 0x40, kVariadic = 0x80;
inline constexpr Kind kShape = 0x100;  // an input as inference sees it
inline constexpr Kind kInput = 0x200, kOutput = 0x400, kAttribute = 0x800, kService = 0x1000;
inline constexpr Kind kRole = kInput | kOutput | kAttribute | kService;
inline constexpr Kind kEnd = 0;

struct Spelling {
  __attribute__((cold)) explicit Spelling(Kind kind) {
    constexpr const char* kAttributes[] = {
        "",           "int64_t",      "double",      "bool",      "dlop::Str", "dlop::DType",
        "dlop::Ints", "dlop::Floats", "dlop::Bools", "dlop::Strs"};
    constexpr const char* kFormats[] = {"dlop::", "dlop::Csr", "dlop::RowSparse"};
    const bool attribute = kind & kAttribute;
    const char* access = kind & kShape     ? "Shape"
                         : kind & kMutable ? "Mutable"
                         : kind & kDynamic ? "DynamicOutput"
                         : kind & kInput   ? "Input"
                                           : "Output";
    std::snprintf(text, sizeof text, "%s%s%s%s%s%s", kind & kVariadic ? "dlop::Variadic<" : "",
                  kind & kOptional ? "dlop::Optional<" : "",
                  attribute ? kAttributes[kind & kDetail] : kFormats[kind & kDetail], attribute ? "" : access,
                  kind & kOptional ? ">" : "", kind & kVariadic ? ">" : "");
  }
  char text[80];
};

// Walks the parameters of a signature that the host has accepted.
class SignatureReader {
 public:
  explicit SignatureReader(const char* signature) : at_(signature) {}

  // Moves to the next parameter, and gives its kind or kEnd.
  __attribute__((cold)) Kind next() {
    for (advance(); length_ != 0 && !is_word(); advance()) {
      if (is(")") && outputs_) return kEnd;
      if (is(">")) outputs_ = true;
    }
    if (length_ == 0) return kEnd;
    name = token_;
    name_length = length_;
    advance();
    Kind kind = outputs_ ? kOutput : kInput;
    Kind attribute = 0;
    for (advance(); is_word() && !attribute; advance()) {
      if (peek() == '[' || peek() == '=' || peek() == ',' || peek() == ')' || peek() == '?') {
        attribute = is("int") ? 1 : is("float") ? 2 : is("bool") ? 3 : is("str") ? 4 : is("dtype") ? 5 : 0;
      } else {
        kind |= is("mut") ? kMutable : is("csr") ? 1 : is("row_sparse") ? 2 : 0;
      }
    }
    if (outputs_ && is("?")) advance();  // a dtype that the callback gives
    if (attribute && is("[")) attribute = peek() != ']' ? 0 : attribute + DLOP_ATTR_INTS - DLOP_ATTR_INT;
    kind |= read_marks(kind);
    return attribute && !outputs_ ? kAttribute | attribute | (kind & kOptional) : kind;
  }

  // Moves past the op's name.
  void start() { advance(); }

  const char* name = nullptr;
  int name_length = 0;

 private:
  // Reads to the end of a parameter.
  __attribute__((cold)) Kind read_marks(Kind kind) {
    Kind marks = 0;
    bool after_shape = false;
    for (int depth = 0; length_ != 0 && (depth > 0 || !(is(",") || is(")"))); advance()) {
      if (is("[") || is("(")) ++depth;
      if (is("]") || is(")")) after_shape = --depth == 0;
      if (depth == 0) marks |= is("?") ? kOptional : after_shape && (is("+") || is("*")) ? kVariadic : 0;
      if (depth > 0 && kind == kOutput && is_word() && is_dynamic()) marks |= kDynamic;
    }
    at_ = token_;
    return marks;
  }

  // Whether the current word is a size that this output or an earlier one declares with `<=`.
  __attribute__((cold)) bool is_dynamic() {
    for (int i = 0; i < num_dynamic_; ++i) {
      if (!std::strncmp(dynamic_[i], token_, size_t(length_)) && !is_letter(dynamic_[i][length_]))
        return true;
    }
    if (peek() != '<' || num_dynamic_ == 64) return false;
    dynamic_[num_dynamic_++] = token_;
    return true;
  }

  __attribute__((cold, noinline)) void advance() {
    peek();
    token_ = at_;
    if (is_letter(*at_)) {
      while (is_letter(*at_)) ++at_;
    } else if (*at_ == '"' || *at_ == '\'') {
      for (++at_; *at_ && *at_ != *token_; ++at_) at_ += *at_ == '\\' && at_[1];
      at_ += *at_ != 0;
    } else {
      at_ += *at_ != 0;
    }
    length_ = static_cast<int>(at_ - token_);
  }
  __attribute__((cold, noinline)) char peek() { return *(at_ += std::strspn(at_, " \t\n\v\f\r")); }
  __attribute__((cold, noinline)) bool is(const char* text) const {
    return !std::strncmp(token_, text, size_t(length_)) && !text[length_];
  }
  bool is_word() const { return is_letter(*token_); }
  static bool is_letter(char c) {
    return unsigned((c | 32) - 'a') < 26 || unsigned(c - '0') < 10 || c == '_';
  }

  const char* at_;
  const char* token_ = nullptr;
  int length_ = 0;
  bool outputs_ = false;
  const char* dynamic_[64];
  int num_dynamic_ = 0;
};

// `taken` lists a function's parameters and ends with kEnd. Those of each role match the signature's in
// order. An inference callback takes no outputs.
__attribute__((cold)) inline void check_fit(const char* signature, const Kind* taken, bool inference) {
  const char* function = inference ? "inference callback" : "kernel";
  const char* op = signature + std::strspn(signature, " \t\r\n");
  const auto op_length = static_cast<int>(std::strcspn(op, " \t\r\n("));
  const Kind* cursors[] = {taken, taken, taken};
  const auto next_taken = [&](Kind role) {
    const Kind*& cursor = cursors[role == kInput ? 0 : role == kOutput ? 1 : 2];
    while (*cursor != kEnd && !(*cursor & role)) ++cursor;
    return *cursor == kEnd ? kEnd : *cursor++;
  };

  SignatureReader reader(signature);
  reader.start();
  for (Kind needed = reader.next(); needed != kEnd; needed = reader.next()) {
    if (inference && needed & kOutput) break;
    if (inference && needed & kInput) needed = kInput | kShape | (needed & (kOptional | kVariadic));
    const Kind given = next_taken(needed & kRole);
    if (given == needed) continue;
    fail(DLOP_LOAD_FAILED, "%.*s: the %s must take '%.*s' as %s; it takes %s", op_length, op, function,
         reader.name_length, reader.name, Spelling(needed).text,
         given == kEnd ? "nothing for it" : Spelling(given).text);
  }
  for (Kind role = kInput; role <= kAttribute; role <<= 1) {
    const Kind extra = next_taken(role);
    if (extra == kEnd) continue;
    fail(DLOP_LOAD_FAILED, "%.*s: the %s takes an extra %s, which the signature does not have", op_length, op,
         function, Spelling(extra).text);
  }
}

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_FIT_HPP_
