@testset "the environment variable takes precedence over the preference" begin
    mktempdir() do directory
        link = joinpath(directory, "liblinked.so")
        symlink(C.libnystep, link)
        code = "using NyStep; print(NyStep.C.libnystep, ' ', NyStep.Optimizer([1.0]))"
        @test run_julia(code, "NYSTEP_LIBRARY" => link) == (true, "$link NyStep.Optimizer(clean, 1 array, 1 weight)")

        write(joinpath(directory, "Project.toml"), "[extras]\nNyStep = \"$(NyStep.PACKAGE_UUID)\"\n")
        write(joinpath(directory, "LocalPreferences.toml"), "[NyStep]\nlibrary = $(repr(link))\n")
        pushfirst!(LOAD_PATH, directory)
        try
            @test withenv(NyStep.locate_library, "NYSTEP_LIBRARY" => nothing) == link
            @test_throws ["NYSTEP_LIBRARY", "absent.so"] withenv(NyStep.locate_library, "NYSTEP_LIBRARY" => "absent.so")
        finally
            popfirst!(LOAD_PATH)
        end
    end
end

@testset "a checkout without a library builds one" begin
    mktempdir() do checkout
        source = joinpath(mkpath(joinpath(checkout, "bindings", "julia", "src")), "library.jl")
        cp(joinpath(pkgdir(NyStep), "src", "library.jl"), source)
        code = read(source, String) * "locate_library()"
        locate() = withenv(() -> include_string(Module(), code, source), "NYSTEP_LIBRARY" => nothing)
        @test_throws ["is missing", "Pkg.build"] locate()

        # A crate of the same name that builds quickly.
        touch(joinpath(mkpath(joinpath(checkout, "include")), "nystep.h"))
        touch(joinpath(mkpath(joinpath(checkout, "src")), "lib.rs"))
        package = "name = \"nystep\"\nversion = \"0.0.0\"\n"
        write(joinpath(checkout, "Cargo.toml"),
            "[package]\n$(package)edition = \"2024\"\n[lib]\ncrate-type = [\"cdylib\"]\n")
        write(joinpath(checkout, "Cargo.lock"), "version = 4\n[[package]]\n$package")
        @test_throws "needs cargo" withenv(locate, "PATH" => checkout)
        built = @test_logs (:info, r"Building") withenv(locate, "CARGO_TERM_QUIET" => "true")
        @test isfile(built) && startswith(built, checkout)
    end
end
