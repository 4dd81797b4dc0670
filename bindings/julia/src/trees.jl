# The containers of a model and of its gradient.

"The containers that are traversed. Each keeps its items alive, so preserving a tree preserves its arrays."
const Container = Union{Tuple,NamedTuple,Vector,Dict}

iscontainer(x) = x isa Container && !(x isa AbstractArray{<:Number})

"Whether `x` is a struct whose fields may hold parameters."
islayer(x) = isstructtype(typeof(x)) &&
    !(x isa Union{Container,AbstractArray,AbstractString,Function,Module,Nothing,Number,Symbol,Type})

@generated get_fields(layer) = :((; $((:($name = getfield(layer, $(QuoteNode(name)))) for name in fieldnames(layer))...)))

"A gradient as arrays, containers and `nothing`. Extended once ChainRulesCore is loaded."
normalize_gradient(grad) = grad

"An array within a flat vector."
struct Component
    name::String
    offset::Int
    size::Dims
end

"The `Component`s of a vector with named axes, or `nothing`. Extended once ComponentArrays is loaded."
list_components(x) = nothing

"`x` without its named axes."
get_flat_data(x) = x

view_component(flat::AbstractVector, offset::Int, size::Dims) = reshape(view(flat, offset+1:offset+prod(size)), size)

"`tree` as a `Container` if it is a struct or has components. `model` is the part of the model that it belongs to."
function get_children(tree, model)
    components = list_components(model)
    if components !== nothing && tree isa AbstractVector && length(tree) == length(model)
        return Dict(part.name => view_component(get_flat_data(tree), part.offset, part.size) for part in components)
    end
    return islayer(tree) ? get_fields(tree) : tree
end

"The array that `x` is the transpose of, or else `x`."
strip_transpose(x) = x isa Union{Adjoint,Transpose} ? parent(x) : x
