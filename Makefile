# docs/development.md describes the targets and their variables.

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
PKG ?= ./...
TIMEOUT ?= 20m

CACHE := /var/cache/sandboxd-test
TAGS := netgo,osusergo,runc_nocriu
LDFLAGS := -s -w -X github.com/sandboxd/sandboxd/internal/version.Version=$(VERSION)
GO_BUILD := flock bin go build -tags $(TAGS)
GO_TEST_FLAGS = -timeout $(TIMEOUT) $(if $(RUN),-run '$(value RUN)') $(if $(V),-v) $(ARGS)

# Where scripts/setup puts Go if the machine's own is too old.
export PATH := $(CACHE)/go/bin:$(PATH)
export SANDBOXTEST_AS := $(AS_USER)
export SANDBOXTEST_IMAGES := $(IMAGES)
export SANDBOXTEST_KEEP := $(KEEP)

.PHONY: build toolchain bin/sandboxd bin/sandboxhub test clean

build: bin/sandboxd bin/sandboxhub

toolchain:
	@scripts/setup build
	@mkdir -p bin

bin/sandboxd: toolchain
	CGO_ENABLED=1 $(GO_BUILD) -ldflags '$(LDFLAGS) -linkmode external -extldflags -static' -o $@ ./cmd/sandboxd

bin/sandboxhub: toolchain
	$(GO_BUILD) -ldflags '$(LDFLAGS)' -o $@ ./cmd/sandboxhub

# Packages under internal do not drive the programs, and only test/poll drives the hub.
test: toolchain $(if $(filter-out ./internal/%,$(PKG)),bin/sandboxd) $(if $(filter %... ./test/poll%,$(filter-out ./internal/%,$(PKG))),bin/sandboxhub)
	scripts/test $(PKG) $(GO_TEST_FLAGS)

clean:
	rm -rf bin dist
