#include <dlop/host.h>

const char* dlop_version() { return DLOP_VERSION; }
