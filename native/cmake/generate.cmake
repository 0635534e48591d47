# Has flatc write the readers of our files and of ExecuTorch's, into `generated`.
find_path(VKDELEGATE_FLATBUFFERS_HEADERS flatbuffers/flatbuffers.h REQUIRED NO_CMAKE_FIND_ROOT_PATH)
# It must be of the headers' release. ExecuTorch's wheel puts another on the PATH.
find_program(VKDELEGATE_FLATC flatc HINTS ${VKDELEGATE_FLATBUFFERS_HEADERS}/../bin REQUIRED
  NO_CMAKE_FIND_ROOT_PATH)
find_path(VKDELEGATE_VULKAN_HEADERS vulkan/vulkan_core.h REQUIRED NO_CMAKE_FIND_ROOT_PATH)
find_path(VKDELEGATE_EXECUTORCH schema/program.fbs REQUIRED NO_CMAKE_FIND_ROOT_PATH
  DOC "ExecuTorch's Python package, or its sources")

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
foreach(schema
    ${repository}/vkdelegate/format/schema.fbs
    ${repository}/vkdelegate/format/executable.fbs
    ${repository}/vkdelegate/format/native.fbs
    ${VKDELEGATE_EXECUTORCH}/schema/scalar_type.fbs
    ${VKDELEGATE_EXECUTORCH}/schema/program.fbs
    ${VKDELEGATE_EXECUTORCH}/extension/flat_tensor/serialize/flat_tensor.fbs)
  get_filename_component(stem ${schema} NAME_WE)
  add_custom_command(OUTPUT ${generated}/${stem}_generated.h DEPENDS ${schema} VERBATIM
    COMMAND ${VKDELEGATE_FLATC} --cpp --scoped-enums --no-warnings -o ${generated} ${schema})
  list(APPEND generated_headers ${generated}/${stem}_generated.h)
endforeach()
add_custom_target(vkdelegate_schemas DEPENDS ${generated_headers})

add_library(vkdelegate_headers INTERFACE)
add_dependencies(vkdelegate_headers vkdelegate_schemas)
target_include_directories(vkdelegate_headers INTERFACE include src)
target_include_directories(vkdelegate_headers SYSTEM INTERFACE
  ${generated} ${VKDELEGATE_FLATBUFFERS_HEADERS} ${VKDELEGATE_VULKAN_HEADERS})
