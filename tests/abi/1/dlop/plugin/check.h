/* What an op tells `dlop check` beyond its signature. No call is affected. docs/check.md has the grammars.
 *
 * Each is a DlopExtension of an op, whose `data` is text. An op may have several of each. */
#ifndef DLOP_PLUGIN_CHECK_H_
#define DLOP_PLUGIN_CHECK_H_

#include <lib_api.h>

#define DLOP_CHECK_VERSION 1

/* The values that the op is made for: "x > 0, 0 <= index < V". */
#define DLOP_CHECK_DOMAIN "dlop.check.domain"

/* A call to try: "x: f32[2, 64], k = 3". */
#define DLOP_CHECK_SAMPLE "dlop.check.sample"

/* A kind of finding that is by design: "wrong-gradient". */
#define DLOP_CHECK_WAIVER "dlop.check.waiver"

#endif /* DLOP_PLUGIN_CHECK_H_ */
