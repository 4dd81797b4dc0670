// Helpers of the C++ test programs. Each runs the check that its first argument names, and prints nothing if it passes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <nystep.hpp>
#include <random>

#define CHECK(...) ((__VA_ARGS__) ? void() : fail(__FILE__, __LINE__, #__VA_ARGS__))

/// The statement must throw a nystep::Error with this status, whose message contains `substring`.
#define CHECK_THROWS(status, substring, ...) check_throws(__FILE__, __LINE__, status, substring, [&] { __VA_ARGS__; })

[[noreturn]] inline void fail(const char *file, int line, const std::string &message) {
    std::fprintf(stderr, "%s:%d: %s\n", file, line, message.c_str());
    std::exit(1);
}

inline bool contains(const std::string &text, const std::string &substring) {
    return text.find(substring) != text.npos;
}

inline void check_throws(const char *file, int line, nys_status status, const std::string &substring,
                         const std::function<void()> &statement) {
    try {
        statement();
    } catch (const nystep::Error &error) {
        if (error.status() == status && contains(error.what(), substring)) return;
        fail(file, line, "status " + std::to_string(error.status()) + ": " + error.what());
    }
    fail(file, line, "nothing was thrown");
}

template <class T = float>
std::vector<T> generate_noise(size_t count, size_t seed) {
    std::mt19937 random(static_cast<unsigned>(seed));
    std::vector<T> values(count);
    for (T &value : values) value = std::normal_distribution<T>()(random);
    return values;
}

/// The norm of the difference, relative to that of `expected`.
template <class T>
double compute_relative_error(const std::vector<T> &actual, const std::vector<T> &expected) {
    CHECK(actual.size() == expected.size());
    double squared_error = 0, squared_norm = 1e-300;
    for (size_t index = 0; index < actual.size(); index++) {
        squared_error += std::pow(actual[index] - expected[index], 2);
        squared_norm += std::pow(expected[index], 2);
    }
    return std::sqrt(squared_error / squared_norm);
}

/// With no argument it lists the checks, and "all" runs each.
inline int run_checks(int argc, char **argv, const std::map<std::string, void (*)()> &checks) {
    if (argc > 1 && argv[1] != std::string("all")) return checks.at(argv[1])(), 0;
    for (const auto &[name, check] : checks) argc > 1 ? check() : void(std::puts(name.c_str()));
    return 0;
}
