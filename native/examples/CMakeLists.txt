# Builds inside vkdelegate's own build, or on its own against an installed one.
cmake_minimum_required(VERSION 3.22)
project(vkdelegate_examples LANGUAGES C CXX)
if(NOT TARGET vkdelegate::vkdelegate)
  find_package(vkdelegate REQUIRED)
endif()

add_executable(example_c classify.c)
target_link_libraries(example_c PRIVATE vkdelegate::vkdelegate)

if(TARGET vkdelegate::executorch)
  find_package(executorch REQUIRED)
  add_executable(example_module module.cpp)
  target_link_libraries(example_module PRIVATE vkdelegate::executorch ${EXECUTORCH_LIBRARIES})
endif()
