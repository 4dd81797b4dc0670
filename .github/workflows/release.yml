# Builds and tests every platform's packages from a tag, and attaches them to a draft release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  package:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    strategy:
      fail-fast: false
      matrix:
        include:
          # AlmaLinux 8 has glibc 2.28, the oldest that PyTorch's wheels support.
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-latest, container: "almalinux:8" }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-24.04-arm, container: "almalinux:8" }
          - { target: x86_64-apple-darwin, runner: macos-15-intel }
          - { target: aarch64-apple-darwin, runner: macos-latest }
          - { target: x86_64-pc-windows-msvc, runner: windows-latest }
          - { target: aarch64-pc-windows-msvc, runner: windows-11-arm }
          # Python and Julia load MSVC's DLL, so MinGW gets only the archive.
          - { target: x86_64-pc-windows-gnu, runner: windows-latest, generator: MinGW Makefiles, only: archive }
    env:
      MACOSX_DEPLOYMENT_TARGET: "11.0"
      NYSTEP_CARGO_TARGET: ${{ matrix.target }}
      NYSTEP_RELEASE_URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
      UV_PYTHON: "3.14"
    steps:
      - name: Install the container's tools
        if: matrix.container
        run: |
          dnf install --assumeyes cmake gcc-toolset-14-gcc-c++ git-core make
          echo /opt/rh/gcc-toolset-14/root/usr/bin >>"$GITHUB_PATH"
      - name: Select CMake's generator
        if: matrix.generator
        run: echo "CMAKE_GENERATOR=${{ matrix.generator }}" >>"$GITHUB_ENV"
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v10.4.2
      - uses: dtolnay/rust-toolchain@stable
        with:
          targets: ${{ matrix.target }}
      - run: scripts/package ${{ matrix.only || 'archive wheel artifact' }}
      - run: uv tool run pytest tests/release/test_packages.py -k "${{ matrix.only || 'archive or wheel' }}"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: dist

  release:
    needs: package
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - run: scripts/package julia
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file CHANGELOG.md dist/*.tar.gz dist/*.whl
        env:
          GH_TOKEN: ${{ github.token }}
