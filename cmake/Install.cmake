# `cmake --install` makes a tree that needs no checkout, and can be moved:
#   bin/cohort, lib/cohort/*.so, share/    the component "program"
#   lib/cohort/wheels/                     the component "wheels"; a link to a site-packages folder
#                                          with requirements/runtime.txt can stand in for it

get_property(libraries GLOBAL PROPERTY COHORT_LIBRARIES)
list(APPEND libraries cohort_proto)

set(search "" /wheels/torch/lib /wheels/nvidia/cu13/lib /wheels/nvidia/cudnn/lib
  /wheels/nvidia/nccl/lib /wheels/pyarrow)
list(TRANSFORM search PREPEND "$ORIGIN" OUTPUT_VARIABLE from_library)
list(TRANSFORM search PREPEND "$ORIGIN/../lib/cohort" OUTPUT_VARIABLE from_program)
# The build folder has the same layout, so the search paths need no change on the way. To make room
# for one, CMake would pad them with empty entries, which stand for the current folder.
set_target_properties(${libraries} PROPERTIES INSTALL_RPATH "${from_library}" BUILD_WITH_INSTALL_RPATH ON)
set_target_properties(cohort PROPERTIES INSTALL_RPATH "${from_program}" BUILD_WITH_INSTALL_RPATH ON)
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/lib/cohort")
file(CREATE_LINK "${COHORT_DEPS}/site" "${PROJECT_BINARY_DIR}/lib/cohort/wheels" SYMBOLIC)
file(CREATE_LINK bin/cohort "${PROJECT_BINARY_DIR}/cohort" SYMBOLIC)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME program)
install(TARGETS cohort ${libraries} RUNTIME DESTINATION bin LIBRARY DESTINATION lib/cohort)
foreach(folder deploy docs examples proto python)
  install(DIRECTORY ${folder} DESTINATION share/cohort OPTIONAL USE_SOURCE_PERMISSIONS
    REGEX "/(__pycache__|[^/]*\\.egg-info|CMakeLists\\.txt|build|runs)$" EXCLUDE)
endforeach()

install(CODE [[
  foreach(entry "bash;bash-completion/completions/cohort" "fish;fish/vendor_completions.d/cohort.fish")
    list(POP_FRONT entry shell path)
    execute_process(COMMAND "$<TARGET_FILE:cohort>" completion ${shell}
      OUTPUT_VARIABLE script COMMAND_ERROR_IS_FATAL ANY)
    file(WRITE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/share/${path}" "${script}")
  endforeach()
]])

# These are 3 GB, so they are hard links where the disk allows it.
install(CODE "set(site [[${COHORT_DEPS}/site]])" COMPONENT wheels)
install(CODE [[
  cmake_path(ABSOLUTE_PATH CMAKE_INSTALL_PREFIX NORMALIZE OUTPUT_VARIABLE prefix)
  set(wheels "$ENV{DESTDIR}${prefix}/lib/cohort/wheels")
  file(REMOVE_RECURSE "${wheels}")
  file(GLOB libraries RELATIVE "${site}" "${site}/torch/lib/*.so*" "${site}/nvidia/*/lib/*.so.*"
    "${site}/pyarrow/libarrow.so.*" "${site}/pyarrow/libparquet.so.*")
  foreach(library IN LISTS libraries)
    cmake_path(GET library PARENT_PATH folder)
    file(MAKE_DIRECTORY "${wheels}/${folder}")
    file(CREATE_LINK "${site}/${library}" "${wheels}/${library}" COPY_ON_ERROR)
  endforeach()
]] COMPONENT wheels)
