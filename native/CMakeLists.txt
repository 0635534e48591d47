cmake_minimum_required(VERSION 3.22)  # and 3.28 for the package in ExecuTorch's wheel

get_filename_component(repository ${CMAKE_CURRENT_SOURCE_DIR} DIRECTORY)
file(STRINGS ${repository}/vkdelegate/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(vkdelegate VERSION ${version} LANGUAGES C CXX)

option(VKDELEGATE_BACKEND "Build libvkdelegate_executorch, against ExecuTorch's runtime" OFF)
option(VKDELEGATE_TESTS "Build the examples and the tests' programs" OFF)
option(VKDELEGATE_FUZZER "Build the fuzzer, which needs Clang" OFF)

include(GNUInstallDirs)
find_package(Threads REQUIRED)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT MSVC)
  # Vulkan's structs are meant to be filled in part.
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
endif()
if(NOT WIN32)  # MinGW's linker takes very long over many sections
  add_compile_options(-ffunction-sections -fdata-sections)
  add_link_options($<IF:$<PLATFORM_ID:Darwin>,LINKER:-dead_strip,LINKER:--gc-sections>)
endif()
include(cmake/generate.cmake)

# Gives a binary its own C++ library, so that it needs only the system's C library.
function(vkdelegate_stand_alone target)
  if(MINGW)
    target_link_options(${target} PRIVATE -static)
  elseif(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc)
  endif()
endfunction()

# Reads files. It needs no device.
set(reader_sources
  src/base/checksum.cpp src/base/contents.cpp src/base/error.cpp
  src/format/container.cpp src/format/device_report.cpp src/format/executable.cpp
  src/format/library.cpp src/format/needs.cpp src/format/signature.cpp src/format/tensor.cpp)
if(WIN32)
  set(system src/base/system_windows.cpp)
else()
  set(system src/base/system_posix.cpp)
endif()
set_source_files_properties(${system} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(vkdelegate_core OBJECT ${reader_sources} ${system}
  src/vk/api.cpp src/vk/commands.cpp src/vk/context.cpp src/vk/device.cpp src/vk/disk_cache.cpp
  src/vk/instance.cpp src/vk/memory.cpp src/vk/physical.cpp src/vk/staging.cpp
  src/runtime/delegate.cpp src/runtime/pipelines.cpp src/runtime/recording.cpp
  src/runtime/weights.cpp src/api/c_api.cpp src/api/model.cpp)
target_compile_definitions(vkdelegate_core PRIVATE VKD_BUILDING_SHARED VKD_VERSION="${version}")
target_link_libraries(vkdelegate_core PUBLIC vkdelegate_headers Threads::Threads ${CMAKE_DL_LIBS})

add_library(vkdelegate SHARED)
add_library(vkdelegate::vkdelegate ALIAS vkdelegate)
target_link_libraries(vkdelegate PRIVATE vkdelegate_core)
target_include_directories(vkdelegate INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(vkdelegate PRIVATE
  $<$<PLATFORM_ID:Linux,Android>:LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map>)
vkdelegate_stand_alone(vkdelegate)

add_executable(vkdelegate-run
  runner/arrays.cpp runner/generate.cpp runner/main.cpp runner/npy.cpp runner/options.cpp)
target_link_libraries(vkdelegate-run PRIVATE vkdelegate_core)
vkdelegate_stand_alone(vkdelegate-run)
if(MINGW)
  target_link_options(vkdelegate-run PRIVATE -municode)
endif()
set(products vkdelegate vkdelegate-run)

if(VKDELEGATE_BACKEND)
  if(NOT TARGET executorch AND NOT TARGET executorch::runtime)
    find_package(executorch REQUIRED PATHS ${VKDELEGATE_EXECUTORCH}/share/cmake NO_CMAKE_FIND_ROOT_PATH)
  endif()
  add_library(vkdelegate_executorch SHARED executorch/backend.cpp executorch/values.cpp)
  add_library(vkdelegate::executorch ALIAS vkdelegate_executorch)
  # The wheel has the first, and a build from ExecuTorch's sources the second.
  target_link_libraries(vkdelegate_executorch PRIVATE vkdelegate_core
    $<IF:$<TARGET_EXISTS:executorch::runtime>,executorch::runtime,executorch>)
  # Nobody calls into it, so the linker would drop it.
  target_link_options(vkdelegate_executorch INTERFACE
    $<$<PLATFORM_ID:Linux,Android>:LINKER:--push-state,--no-as-needed,$<TARGET_FILE:vkdelegate::executorch>,--pop-state>)
  set_target_properties(vkdelegate_executorch PROPERTIES
    EXPORT_NAME executorch INSTALL_RPATH_USE_LINK_PATH ON)
  list(APPEND products vkdelegate_executorch)
endif()

if(VKDELEGATE_TESTS)
  add_subdirectory(examples)
  add_subdirectory(tests)
  set_target_properties(example_c PROPERTIES LINKER_LANGUAGE CXX)  # for the sanitizers' runtime
endif()

if(VKDELEGATE_FUZZER)
  add_executable(fuzz_reader tests/fuzz_reader.cpp ${reader_sources})
  target_link_libraries(fuzz_reader PRIVATE vkdelegate_headers)
  target_compile_definitions(fuzz_reader PRIVATE FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
  target_compile_options(fuzz_reader PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz_reader PRIVATE -fsanitize=fuzzer)
endif()

include(CMakePackageConfigHelpers)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/vkdelegate)
write_basic_package_version_file(vkdelegate-config-version.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS ${products} EXPORT vkdelegate)
install(FILES include/vkdelegate.h TYPE INCLUDE)
install(EXPORT vkdelegate NAMESPACE vkdelegate:: FILE vkdelegate-config.cmake DESTINATION ${package})
install(FILES ${PROJECT_BINARY_DIR}/vkdelegate-config-version.cmake DESTINATION ${package})
