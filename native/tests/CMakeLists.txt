add_library(faulty_loader SHARED faulty_loader.cpp)
target_link_libraries(faulty_loader PRIVATE vkdelegate_headers ${CMAKE_DL_LIBS})

add_executable(stress stress.cpp)
target_link_libraries(stress PRIVATE vkdelegate faulty_loader Threads::Threads)
