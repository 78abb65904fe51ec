add_library(dlop_rules STATIC axes.cpp dtypes.cpp layout.cpp wiring.cpp)
target_link_libraries(dlop_rules PUBLIC dlop_registry)
target_link_libraries(dlop PRIVATE dlop_rules)
