find_path(DLOP_ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session)
if(NOT DLOP_ONNXRUNTIME_INCLUDE_DIR)
  message(STATUS "ONNX Runtime's header was not found, so its bridge is not built")
  return()
endif()

dlop_add_bridge(onnxruntime attributes.cpp copier.cpp custom_op.cpp node.cpp register.cpp reuse.cpp runner.cpp
  schema.cpp services.cpp shapes.cpp)
target_include_directories(dlop_onnxruntime SYSTEM PRIVATE ${DLOP_ONNXRUNTIME_INCLUDE_DIR})
set_target_properties(dlop_onnxruntime PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${DLOP_HAS_LTO})
