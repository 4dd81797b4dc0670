"The arrays that a `ComponentVector` holds."
module NyStepComponentArraysExt

import NyStep
using ComponentArrays: ComponentVector, getaxes, getdata
using NyStep: Component, join_path

NyStep.get_flat_data(x::ComponentVector) = getdata(x)

# The axes are applied to the indices, so each property is the range that it occupies.
NyStep.list_components(x::ComponentVector) =
    append_components!(Component[], ComponentVector(1:length(x), getaxes(x)), "")

function append_components!(components::Vector{Component}, @nospecialize(indices), name::String)
    if indices isa ComponentVector && !isempty(keys(indices)) && eltype(keys(indices)) === Symbol
        foreach(key -> append_components!(components, getproperty(indices, key), join_path(name, key)), keys(indices))
    elseif isempty(indices)
        return components
    elseif first(indices) isa Integer
        push!(components, Component(name, first(indices) - 1, size(indices)))
    else
        foreach(((key, item),) -> append_components!(components, item, join_path(name, key)), enumerate(indices))
    end
    return components
end

end
