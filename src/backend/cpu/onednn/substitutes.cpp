// What dlop's copy of oneDNN calls in place of the functions that an old libstdc++ lacks: see
// copy_libdnnl.cpp.
#include <cxxabi.h>

#include <exception>
#include <new>

#pragma GCC visibility push(default)
extern "C" {

[[noreturn]] void dlop_call_terminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}

[[noreturn]] void dlop_throw_bad_array_length() { throw std::bad_array_new_length(); }

// The copy is never destroyed, so the exception gains a reference.
void dlop_retain_exception(const std::exception_ptr& pointer) noexcept {
  alignas(std::exception_ptr) unsigned char copy[sizeof pointer];
  new (copy) std::exception_ptr(pointer);
}

void dlop_release_exception(std::exception_ptr& pointer) noexcept { pointer = nullptr; }
}
#pragma GCC visibility pop
