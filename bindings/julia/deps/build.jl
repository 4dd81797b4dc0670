import LibGit2
import Pkg

include("../src/library.jl")

"`Pkg.add` copies only the package's own directory, so the library is built in a clone of the same repository."
function build_from_repository()
    package = Pkg.dependencies()[PACKAGE_UUID]
    package.is_tracking_repo ||
        error("NyStep in $PACKAGE_DIRECTORY has no artifact for $(Sys.MACHINE), and no checkout or repository to " *
              "build from: add it with Pkg.add(url=…, subdir=\"bindings/julia\"), $LIBRARY_ADVICE")
    mktempdir() do checkout
        LibGit2.with(LibGit2.clone(package.git_source, checkout)) do repository
            branch = LibGit2.lookup_branch(repository, "origin/$(package.git_revision)", true)
            revision = branch === nothing ? package.git_revision : LibGit2.name(branch)
            commit = LibGit2.GitCommit(repository, "$revision^{commit}")
            LibGit2.checkout!(repository, string(LibGit2.GitHash(commit)))
        end
        cp(build_library(checkout), get_default_library(); force=true)
    end
end

if get_configured_library() === nothing && get_artifact_library() === nothing
    is_in_checkout() ? build_library(CHECKOUT) : build_from_repository()
end
