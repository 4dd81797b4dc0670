# Finds the shared library, or builds it. deps/build.jl includes this file too.

import Artifacts
import Libdl

const PACKAGE_UUID = Base.UUID("c68c3dea-835a-4643-aec9-9939ecbf2a2a")
const PACKAGE_DIRECTORY = dirname(@__DIR__)
const CHECKOUT = normpath(PACKAGE_DIRECTORY, "..", "..")
const LIBRARY_NAME = Sys.iswindows() ? "nystep.dll" : "libnystep.$(Libdl.dlext)"
const LIBRARY_ADVICE = "or set NYSTEP_LIBRARY or NyStep's preference \"library\" to the path of a built $LIBRARY_NAME"

is_in_checkout() = isfile(joinpath(CHECKOUT, "include", "nystep.h"))

get_cargo_output(checkout::String) = joinpath(checkout, "target", "release", LIBRARY_NAME)

"The path that `NYSTEP_LIBRARY` or the preference `library` specifies, or `nothing`."
function get_configured_library()
    path = get(ENV, "NYSTEP_LIBRARY", "")
    return isempty(path) ? get(Base.get_preferences(PACKAGE_UUID), "library", nothing) : path
end

"The path of the library in this platform's artifact, or `nothing`. Only a package from scripts/package has artifacts."
function get_artifact_library()
    index = joinpath(PACKAGE_DIRECTORY, "Artifacts.toml")
    tree_hash = isfile(index) ? Artifacts.artifact_hash("nystep", index) : nothing
    return tree_hash === nothing ? nothing : joinpath(Artifacts.artifact_path(tree_hash), LIBRARY_NAME)
end

"The path of the library unless one is configured. The file may not exist yet."
function get_default_library()
    is_in_checkout() && return get_cargo_output(CHECKOUT)
    return something(get_artifact_library(), joinpath(PACKAGE_DIRECTORY, "deps", LIBRARY_NAME))
end

"Builds the library of `checkout`, and returns its path."
function build_library(checkout::String)
    Sys.which("cargo") === nothing && error("NyStep needs cargo to build its library: install Rust, $LIBRARY_ADVICE")
    @info "Building $(get_cargo_output(checkout)), which takes a few minutes the first time"
    run(Cmd(`cargo build --release --locked --target-dir target --lib`; dir=checkout))
    return get_cargo_output(checkout)
end

function locate_library()
    path = get_configured_library()
    if path === nothing
        path = get_default_library()
        isfile(path) && return path
        is_in_checkout() && return build_library(CHECKOUT)
        error("NyStep's library $path is missing: run Pkg.instantiate() and Pkg.build(\"NyStep\"), $LIBRARY_ADVICE")
    end
    isfile(path) ||
        error("NYSTEP_LIBRARY or NyStep's preference \"library\" is $(repr(path)); expected the path of a file")
    return abspath(path)
end
