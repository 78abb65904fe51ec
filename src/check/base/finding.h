// What the checker can find. docs/check.md describes each kind.
#pragma once

#include <array>
#include <string>
#include <string_view>

namespace dlop::impl::check {

enum class Kind {
  LoadFailure,
  ExtraExport,
  NewerLibrary,
  BadStatement,
  Crash,
  Hang,
  Failure,
  OutOfBoundsRead,
  OutOfBoundsWrite,
  InputWrite,
  UnwrittenOutput,
  WorkspaceOverrun,
  UnwrittenWorkspace,
  InvalidSparse,
  Nondeterministic,
  ThreadDependent,
  FalseReuse,
  FalseStrides,
  FalseBatch,
  FalseShard,
  FalseOptional,
  StaleState,
  Leak,
  WrongGradient,
  WrongTangent,
  WrongValue,
  DtypeMismatch,
  AxisMismatch,
  FalseFusion,
  SizeDependent,
  IndexOverflow,
  NeedlessOverflow,
  SwallowedNan,
  DeviceMismatch,
  WrongStream,
  UnsafeCapture,
};

constexpr std::string_view name_of(Kind kind) {
  constexpr auto kNames = std::to_array<std::string_view>({
      "load-failure",
      "extra-export",
      "newer-library",
      "bad-statement",
      "crash",
      "hang",
      "failure",
      "out-of-bounds-read",
      "out-of-bounds-write",
      "input-write",
      "unwritten-output",
      "workspace-overrun",
      "unwritten-workspace",
      "invalid-sparse",
      "nondeterministic",
      "thread-dependent",
      "false-reuse",
      "false-strides",
      "false-batch",
      "false-shard",
      "false-optional",
      "stale-state",
      "leak",
      "wrong-gradient",
      "wrong-tangent",
      "wrong-value",
      "dtype-mismatch",
      "axis-mismatch",
      "false-fusion",
      "size-dependent",
      "index-overflow",
      "needless-overflow",
      "swallowed-nan",
      "device-mismatch",
      "wrong-stream",
      "unsafe-capture",
  });
  static_assert(kNames.size() == static_cast<size_t>(Kind::UnsafeCapture) + 1);
  return kNames[static_cast<size_t>(kind)];
}

// Probes throw these.
struct Finding {
  Kind kind;
  std::string message;
};

// A call that ended with DLOP_INVALID_ARGUMENT or DLOP_UNSUPPORTED, which may be the op's right.
struct Refusal : Finding {};

}  // namespace dlop::impl::check
