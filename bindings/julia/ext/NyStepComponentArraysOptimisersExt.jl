"`Optimisers.setup` of a `NyStep.Rule` for a `ComponentVector`."
module NyStepComponentArraysOptimisersExt

import NyStep
import Optimisers
using ComponentArrays: ComponentArray, ComponentVector, getdata

const RuleExtension = Base.get_extension(NyStep, :NyStepOptimisersExt)

# ComponentArrays passes a rule the flat data, so the leaf's state records the axes.
Optimisers.setup(rule::RuleExtension.Rule, x::ComponentVector) =
    Optimisers.Leaf(rule, RuleExtension.create_component_state(rule, x))
Optimisers.setup(rule::RuleExtension.Rule, x::ComponentArray) = Optimisers.setup(rule, getdata(x))

end
