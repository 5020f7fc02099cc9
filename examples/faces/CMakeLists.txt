# Build with build.sh, which exports the two models into EXPORTS first.
cmake_minimum_required(VERSION 3.16)
project(faces C)
set(EXPORTS "" CACHE PATH "The folder that holds the projects detector/ and mesh/")

add_subdirectory("${EXPORTS}/detector" detector)
add_subdirectory("${EXPORTS}/mesh" mesh)
add_executable(faces faces.c "${EXPORTS}/detector/picture_files.c")
set_source_files_properties(faces.c PROPERTIES COMPILE_OPTIONS "-iquote${EXPORTS}/detector")
target_link_libraries(faces detector_model mesh_model)
