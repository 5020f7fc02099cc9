# In the folder where an example was prepared: cmake -S THIS_FOLDER -B build && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(speech C)
set(EXPORTS "${CMAKE_BINARY_DIR}/.." CACHE PATH "The folder that holds the exported projects")

# Built if its projects are there. The first lends its code for WAV files.
function(example name first)
  if(NOT EXISTS "${EXPORTS}/${first}/CMakeLists.txt")
    return()
  endif()
  file(GLOB wav_files "${EXPORTS}/${first}/wav_files.c")
  add_executable(${name} ${name}.c ${wav_files})
  target_compile_options(${name} PRIVATE "-iquote${EXPORTS}/${first}")
  foreach(model ${first} ${ARGN})
    add_subdirectory("${EXPORTS}/${model}" ${model} EXCLUDE_FROM_ALL)
    target_link_libraries(${name} ${model}_model)
  endforeach()
endfunction()

example(denoise dtln_1 dtln_2)
example(wake_word mel embedding word)
example(whisper encoder decoder)
example(piper vocoder)
example(chat smollm)
