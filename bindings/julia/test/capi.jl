include("../gen/generate.jl")

@testset "src/capi.jl is current; if not, run scripts/julia bindings/julia/gen/generate.jl" begin
    is_current = Generate.translate(read(Generate.HEADER, String)) == read(Generate.OUTPUT, String)
    @test is_current
end

@testset "sizes, offsets and constants are the C compiler's" begin
    julia_values = Pair{String,Int}[]
    for name in names(C; all=true)
        startswith(lowercase(String(name)), "nys_") || continue
        value = getfield(C, name)
        value isa Integer && push!(julia_values, "$name" => value)
        value isa DataType && isconcretetype(value) || continue
        push!(julia_values, "sizeof($name)" => sizeof(value))
        for (index, field) in enumerate(fieldnames(value))
            push!(julia_values, "offsetof($name, $field)" => fieldoffset(value, index))
            push!(julia_values, "sizeof((($name *)0)->$field)" => sizeof(fieldtype(value, index)))
        end
    end
    source = tempname() * ".c"
    prints = join("printf(\"%lld\\n\", (long long)($expression));\n" for (expression, _) in julia_values)
    write(source, "#include <nystep.h>\n#include <stddef.h>\n#include <stdio.h>\nint main(void) {\n$prints}\n")
    c_result = first.(julia_values) .=> parse.(Int, split(String(run_c(source))))
    rm(source)
    @test length(julia_values) > 150
    @test setdiff(julia_values, c_result) == []
end

@testset "every function is in the library" begin
    library = NyStep.Libdl.dlopen(C.libnystep)
    functions = filter(name -> startswith(String(name), "nys_") && getfield(C, name) isa Function, names(C; all=true))
    @test :nys_step in functions
    @test filter(name -> NyStep.Libdl.dlsym(library, name; throw_error=false) === nothing, functions) == []
    @test VersionNumber(unsafe_string(C.nys_version())) == pkgversion(NyStep)
end

@testset "the generator translates other declarations, and rejects unsupported ones" begin
    source = Generate.translate("""
        #define NYS_MAX 0x10ULL
        typedef struct nys_grid {
          float cells[2][3];
          int32_t (*visit)(void *context, int64_t row);
          uint8_t end;
        } nys_grid;
        Foreign *nys_walk(const struct nys_grid *grid, double corner[2], void (*done)(int32_t, int32_t));
        """)
    for line in [
        "const NYS_MAX = 0x10\n", "cells::NTuple{2,NTuple{3,Float32}}", "visit::Ptr{Cvoid}", "var\"end\"::UInt8",
        "nys_walk(grid, corner, done)", "grid::Ptr{nys_grid}", "corner::Ptr{Float64}", ")::Ptr{Cvoid}",
    ]
        @test occursin(line, source)
    end
    @test_throws "unknown type" Generate.translate("void nys_take(Foreign value);")
    @test_throws "cannot parse" Generate.translate("typedef union nys_either { float a; } nys_either;")
end
