# find_package(nystep) gives the targets nystep::shared and nystep::static.
include("${CMAKE_CURRENT_LIST_DIR}/nystepTargets.cmake")
