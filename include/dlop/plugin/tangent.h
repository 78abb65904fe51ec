/* An extension of the plugin ABI for forward-mode derivatives. It is C99, and lib_api.h's rules hold here
 * too.
 *
 * An op lists this extension, with the name of another op of its library as the data: a `const char*`. That
 * op takes tangent_<input> and returns tangent_<output>, and is wired by name as a backward is.
 */
#ifndef DLOP_PLUGIN_TANGENT_H_
#define DLOP_PLUGIN_TANGENT_H_

#define DLOP_TANGENT "dlop.tangent"
#define DLOP_TANGENT_VERSION 1

#endif /* DLOP_PLUGIN_TANGENT_H_ */
