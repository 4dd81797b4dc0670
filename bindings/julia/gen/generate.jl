# Translates include/nystep.h into src/capi.jl. To regenerate: scripts/julia bindings/julia/gen/generate.jl
#
# It reads the C that cbindgen writes, and fails on any declaration that it does not support.
module Generate

const HEADER = joinpath(@__DIR__, "..", "..", "..", "include", "nystep.h")
const OUTPUT = joinpath(@__DIR__, "..", "src", "capi.jl")

const PRIMITIVES = Dict(
    "void" => "Cvoid", "char" => "UInt8", "bool" => "Bool", "int" => "Cint", "float" => "Float32",
    "double" => "Float64", "size_t" => "Csize_t", "ptrdiff_t" => "Cptrdiff_t", "intptr_t" => "Int",
    "uintptr_t" => "UInt",
    ("int$(bits)_t" => "Int$bits" for bits in (8, 16, 32, 64))...,
    ("uint$(bits)_t" => "UInt$bits" for bits in (8, 16, 32, 64))...,
)

"Maps C type names to Julia's. Each typedef adds an entry."
const Types = Dict{String,String}

"The header without comments and C++-only sections."
function strip_for_c(header)
    text = replace(header, r"/\*.*?\*/"s => "", r"//.*" => "", "\\\n" => " ")
    return replace(text, r"#ifdef __cplusplus.*?#(else|endif)"s => "")
end

"Splits `text` at each `separator` that no bracket encloses."
function split_outside_brackets(text, separator)
    parts, depth, start = String[], 0, 1
    for (index, char) in pairs(text * separator)
        depth += (char in "({[") - (char in ")}]")
        if char == separator && depth == 0
            push!(parts, join(split(text[start:prevind(text, index)]), ' '))
            start = index + 1
        end
    end
    return filter!(!isempty, parts)
end

format_identifier(name) = Meta.parse(name; raise=false) isa Symbol ? String(name) : "var\"$name\""

"The name and the Julia type that a declaration such as `const int64_t *shape` gives."
function parse_declarator(types::Types, text; argument=false)
    callback = match(r"\(\*(\w+)\) ?\(", text)
    callback === nothing || return format_identifier(callback[1]), "Ptr{Cvoid}"
    unqualified = strip(replace(text, r"\b(const|struct|enum)\b" => ""))
    parts = match(r"^(\w+)([\s*]+)(\w+)((?:\[\w+\])*)$", unqualified)
    parts === nothing && error("cannot parse the declaration `$text`")
    name, pointer_depth = format_identifier(parts[3]), count('*', parts[2])
    argument && occursin(r"^const char \*\w+$", text) && return name, "Cstring"
    type = get(types, parts[1], pointer_depth > 0 ? "Cvoid" : nothing)
    type === nothing && error("unknown type in `$text`")
    type = "Ptr{"^pointer_depth * type * "}"^pointer_depth
    lengths = [length[1] for length in eachmatch(r"\[(\w+)\]", parts[4])]
    for (axis, length) in Iterators.reverse(pairs(lengths))
        type = argument && axis == 1 ? "Ptr{$type}" : "NTuple{$length,$type}"
    end
    return name, type
end

function translate_constants(text)
    # Macros with arguments, and those built on them, initialise structs: keyword constructors do that here.
    definitions = eachmatch(r"^#define (\w+) +(?!\w+\()(\S.*?) *$"m, text)
    strip_suffix(value) = replace(value, r"\b(\d+|0x[[:xdigit:]]+)[uUlL]+\b" => s"\1")
    return join("const $name = $(strip_suffix(value))\n" for (name, value) in definitions)
end

function translate_struct(types::Types, name, body)
    fields = map(split_outside_brackets(body, ';')) do text
        field, type = parse_declarator(types, text)
        return "    $field::$type = zeroed($type)\n"
    end
    startswith(fields[1], "    size::") && (fields[1] = replace(fields[1], r"zeroed.*" => "sizeof($name)"))
    return "Base.@kwdef struct $name\n$(join(fields))end\n"
end

function translate_function(types::Types, head, list)
    name, result = parse_declarator(types, head)
    texts = list == "void" ? String[] : split_outside_brackets(list, ',')
    arguments = [parse_declarator(types, text; argument=true) for text in texts]
    typed_arguments = join("        $argument::$type,\n" for (argument, type) in arguments)
    return """
        function $name($(join(first.(arguments), ", ")))
            return @call libnystep.$name($(isempty(typed_arguments) ? "" : "\n$typed_arguments    "))::$result
        end
        """
end

function translate_declaration(types::Types, text)
    if (parts = match(r"^typedef struct (\w+) (?:\{(.*)\} )?\1$", text)) !== nothing
        name = types[parts[1]] = parts[1]
        return parts[2] === nothing ? "abstract type $name end\n" : translate_struct(types, name, parts[2])
    elseif startswith(text, "typedef ")
        name, type = parse_declarator(types, chopprefix(text, "typedef "))
        types[name] = name
        return "const $name = $type\n"
    elseif (parts = match(r"^([^(]+)\((.*)\)$", text)) !== nothing
        return translate_function(types, parts...)
    end
    error("cannot parse the declaration `$text`")
end

"The Julia source for the text of a header."
function translate(header::AbstractString)
    text, types = strip_for_c(header), Types(PRIMITIVES)
    statements = split_outside_brackets(replace(text, r"^#.*"m => ""), ';')
    notice = "# Generated from include/nystep.h, which documents these names. Do not edit; run\n" *
             "# scripts/julia bindings/julia/gen/generate.jl\n"
    declarations = [translate_declaration(types, statement) for statement in statements]
    return join([notice; translate_constants(text); declarations], '\n')
end

end

if abspath(PROGRAM_FILE) == @__FILE__
    write(Generate.OUTPUT, Generate.translate(read(Generate.HEADER, String)))
end
