/* A plugin whose definitions come from the test program that loads it. See script.h. */
#include <dlfcn.h>
#include <lib_api.h>

DlopStatus dlop_plugin_entry(DlopRegistrar* registrar) {
  DlopStatus (*entry)(DlopRegistrar*);
  *(void**)&entry = dlsym(dlopen(NULL, RTLD_NOW), "scripted_entry");
  return entry(registrar);
}
