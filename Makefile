# docs/development.md describes the targets and their variables.

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
PREFIX ?= /usr/local
PKG ?= ./...
VM_PKG ?= ./test/sandbox
MODES ?= unit,login
TIMEOUT ?= 20m
FUZZTIME ?= 20s

TAGS := netgo,osusergo,runc_nocriu
LDFLAGS := -s -w -X github.com/sandboxd/sandboxd/internal/version.Version=$(VERSION)
GO_BUILD := flock bin go build -tags $(TAGS)
RUN_FLAG = $(if $(value RUN),-test.run '$(value RUN)')

# Where scripts/setup puts Go, if the machine's own is too old, and other tools.
CACHE := /var/cache/sandboxd-test
export PATH := $(CACHE)/go/bin:$(CACHE)/run/$(shell id -u)/tools/bin:$(PATH)
export SANDBOXTEST_AS := $(AS_USER)
export SANDBOXTEST_IMAGES := $(IMAGES)
export SANDBOXTEST_KEEP := $(KEEP)

.PHONY: build toolchain bin/sandboxd bin/sandboxhub run install dist clean
.PHONY: test soak fuzz test-cpython test-vm test-vm-short test-deb test-install test-umoci check-vagrant lint bench
.DELETE_ON_ERROR:

build: bin/third-party-licenses

toolchain:
	@scripts/setup build
	@mkdir -p bin

bin/sandboxd: toolchain
	CGO_ENABLED=1 $(GO_BUILD) -ldflags '$(LDFLAGS) -linkmode external -extldflags -static' -o $@ ./cmd/sandboxd

bin/sandboxhub: toolchain
	$(GO_BUILD) -ldflags '$(LDFLAGS)' -o $@ ./cmd/sandboxhub

bin/third-party-licenses: bin/sandboxd bin/sandboxhub
	scripts/licenses $^ >$@

run: bin/sandboxd
	scripts/example $(IMAGE)

# It builds nothing, so that `sudo make install` leaves no file of root's in the checkout.
install:
	scripts/install-tree '$(DESTDIR)$(PREFIX)'

dist: build
	scripts/dist $(VERSION)

clean:
	rm -rf bin dist

# Packages under internal do not drive the programs, and only test/poll drives the hub.
END_TO_END = $(filter-out ./internal/%,$(PKG))
test: toolchain $(if $(END_TO_END),bin/sandboxd) $(if $(filter %... ./test/poll%,$(END_TO_END)),bin/sandboxhub)
	scripts/test $(PKG) -timeout $(TIMEOUT) $(RUN_FLAG) $(if $(V),-v) $(ARGS)

test-vm: bin/sandboxd
	scripts/vm $(MODES) $(VM_PKG) -- $(RUN_FLAG) $(ARGS)

test-vm-short: dist
	scripts/vm unit,login,deb ./test/sandbox -- -test.run '^Test(Limit|Isolation)'

test-deb: dist
	scripts/vm deb

test-install:
	scripts/check-install

test-umoci: toolchain
	@scripts/setup umoci
	SANDBOXTEST_TAGS=umoci scripts/test ./internal/imagefs -run Umoci -v

test-cpython: bin/sandboxd
	@scripts/setup standin && scripts/standin build cpython
	SANDBOXTEST_TAGS=cpython scripts/test ./test/cpython -timeout 2h -parallel 4 -v $(RUN_FLAG) $(ARGS)

soak: bin/sandboxd
	scripts/test ./test/faults -timeout 4h -run Soak -v -jobs 100000 -identities 1000 -idle 15s $(ARGS)

fuzz: toolchain
	git grep -o '^func Fuzz\w*' | while IFS=': ' read -r file _ name; do \
		go test -tags $(TAGS) ./$$(dirname $$file) -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZTIME) </dev/null || exit; \
	done

check-vagrant:
	@scripts/setup vagrant
	VAGRANT_CHECKPOINT_DISABLE=1 vagrant validate --ignore-provider

# Cached findings name files by their full paths, so another checkout's would be judged against files that may be gone.
lint: export GOLANGCI_LINT_CACHE := $(CACHE)/run/$(shell id -u)/lint$(CURDIR)
lint: toolchain
	@scripts/setup lint
	golangci-lint run $(PKG)
	shellcheck --external-sources .ci/run scripts/* packaging/add-subordinate-ids packaging/configure packaging/debian/*

bench: bin/sandboxd bin/sandboxhub
	@scripts/setup bench
	SANDBOXTEST_TAGS=bench scripts/without-hybrid scripts/test ./bench -timeout 2h -v $(RUN_FLAG) $(if $(QUICK),-short) $(ARGS)
