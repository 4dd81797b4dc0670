"A tree like `tree`, of dense random arrays."
generate_random_like(rng, tree::AbstractArray{<:Number}) = randn(rng, eltype(tree), size(tree))
generate_random_like(rng, tree::Dict) =
    Dict(key => generate_random_like(rng, tree[key]) for key in sort!(collect(keys(tree))))
generate_random_like(rng, tree) = map(item -> generate_random_like(rng, item), tree)
generate_random_like(_, ::Nothing) = nothing

function create_network(T=Float32)
    rng = Xoshiro(0)
    layer(size...) = (weight=randn(rng, T, size...), bias=randn(rng, T, last(size)))
    return (conv=layer(3, 3, 5, 12), layers=(layer(40, 24), layer(9, 40)))
end

"Runs `steps`, each with its own seeded gradient, which `transform` may convert to another layout."
function train!(opt, params, steps; transform=identity, lr=1e-2)
    for step in steps
        @assert step!(opt, params, transform(generate_random_like(Xoshiro(step), params)); lr)
    end
    return params
end

train_new_optimizer!(params, steps=1:12; transform=identity, options...) =
    train!(NyStep.Optimizer(params; options...), params, steps; transform)

"Compiles and runs a C program against the header and the library, and returns its output."
function run_c(source::String, arguments=``; input=devnull)
    return mktempdir() do directory
        program = joinpath(directory, "program")
        include_path, library = joinpath(CHECKOUT, "include"), C.libnystep
        run(`cc -std=c99 -Wall -Werror -I$include_path $source $library -Wl,-rpath,$(dirname(library)) -o $program`)
        return read(pipeline(`$program $arguments`; stdin=input))
    end
end

"Runs Julia code in a new process with the tests' environment. Returns whether it succeeded, and its output."
function run_julia(code::String, environment::Pair...; arguments=``)
    load_path = "JULIA_LOAD_PATH" => join(Base.load_path(), ':')
    command = addenv(`$(Base.julia_cmd()) -e $code $arguments`, load_path, environment...)
    output = IOBuffer()
    process = run(pipeline(ignorestatus(command); stdout=output, stderr=output))
    return success(process), String(take!(output))
end

"Runs the Julia blocks under one heading of docs/julia.md in a new module, and returns it."
function run_manual_section(heading::String)
    sections = split(read(joinpath(CHECKOUT, "docs", "julia.md"), String), r"^## "m)
    section = only(filter(startswith(heading * "\n"), sections))
    blocks = [block[1] for block in eachmatch(r"```julia\n(.*?)```"s, section)]
    @assert !isempty(blocks)
    Random.seed!(0)
    page_module = Module()
    mktempdir(directory -> cd(() -> include_string(page_module, "using NyStep\n" * join(blocks)), directory))
    return page_module
end

"The value of a variable that `run_manual_section` has just defined."
get_variable(page_module::Module, name::Symbol) = Core.eval(page_module, name)
