package language

// Places in a sandbox that the commands below rely on.
const (
	// SupportDir holds the drivers. CacheDir may be written by any user.
	SupportDir = "/.sandboxd"
	CacheDir   = "/.cache"
	// DepsDir holds the packages that have no place in the image's own tree.
	DepsDir = "/deps"
)

// Official images ship no bytecode. compileall's verdict is ignored, as test data holds bad syntax on purpose.
const pythonWarmUp = `import compileall, os, sys, warnings
warnings.simplefilter("ignore")
for p in filter(os.path.isdir, sys.path): compileall.compile_dir(p, quiet=2)`

// Telemetry would start a helper process at each build, and leave files in HOME.
const goPrelude = `set -e; export XDG_CONFIG_HOME=` + CacheDir + `/config
`

// Go touches a cache entry that looks an hour old, which copies it out of its layer. These never look old.
// Only new entries are changed, or those of a lower layer would be copied too.
const goSealCache = `touch -d '2099-01-01 00:00:00' /tmp/future
find ` + CacheDir + ` -mindepth 1 ! -perm -o+w -exec chmod a+rwX {} +
find "$GOCACHE" -type f ! -newer /tmp/future -exec touch -d '2100-01-01 00:00:00' {} +`

const goWarmUp = goPrelude + `go telemetry off 2>/dev/null || true
mkdir -p ` + DepsDir + `; cd ` + DepsDir + `; go mod init ` + goModule + ` 2>/dev/null
go build std
` + goSealCache

// A fresh trim.txt spares Go its daily walk of the cache.
const goCompile = goPrelude + `if [ -f ` + DepsDir + `/go.sum ]; then cp ` + DepsDir + `/go.mod ` + DepsDir + `/go.sum .
elif [ ! -f go.mod ]; then cp ` + DepsDir + `/go.mod . 2>/dev/null || go mod init ` + goModule + ` 2>/dev/null; fi
date +%s 2>/dev/null >"$GOCACHE/trim.txt" || true
exec go build -buildvcs=false -ldflags='-s -w' -o main .`

func builtIn() []*Language {
	node := Command{"node", "--require", SupportDir + "/node/driver.js"}
	return []*Language{
		{Name: "python", Driver: pythonDriver(), Definition: Definition{
			Aliases: []string{"py", "python3"}, Image: "python:3.12-slim", File: "main.py", Installer: "pip",
			Run:    Command{"python3|python", "{file}"},
			WarmUp: Command{"python3|python", "-I", "-c", pythonWarmUp},
		}},
		{Name: "node", Driver: nodeDriver(true), Definition: Definition{
			Aliases: []string{"js", "javascript", "nodejs"}, Image: "node:22-alpine", File: "main.js", Installer: "npm",
			Run: append(node, "{file}"),
		}},
		{Name: "typescript", Driver: nodeDriver(false), Definition: Definition{
			Aliases: []string{"ts"}, Image: "node:22-alpine", File: "main.ts", Installer: "npm",
			Run: append(node, "--experimental-transform-types", "--disable-warning=ExperimentalWarning", "{file}"),
		}},
		{Name: "go", Definition: Definition{
			Aliases: []string{"golang"}, Image: "golang:1.24-alpine", File: "main.go", Installer: "go",
			Env:     map[string]string{"GOCACHE": CacheDir + "/go-build", "GOMODCACHE": DepsDir + "/mod", "GOFLAGS": "-gcflags=all=-dwarf=false"},
			Compile: shell(goCompile), Run: Command{"{dir}/main"}, WarmUp: shell(goWarmUp),
		}},
		{Name: "ruby", Definition: Definition{
			Aliases: []string{"rb"}, Image: "ruby:3.3-slim", File: "main.rb", Installer: "gem",
			Run: Command{"ruby", "-r" + SupportDir + "/ruby/sync.rb", "{file}"},
		}},
		{Name: "php", Definition: Definition{
			Image: "php:8.3-cli", File: "main.php", Run: Command{"php", "{file}"},
		}},
		{Name: "bash", Definition: Definition{
			Aliases: []string{"sh", "shell"}, Image: "alpine:3.20", File: "main.sh", Installer: "system",
			Run: Command{"bash|sh", "{file}"},
		}},
		{Name: "c", Definition: Definition{
			Image: "gcc:14", File: "main.c",
			Compile: Command{"gcc", "-O2", "-pipe", "-pthread", "-I.", "-o", "main", "{sources}", "-lm"}, Run: Command{"{dir}/main"},
		}},
		{Name: "cpp", Definition: Definition{
			Aliases: []string{"c++", "cc", "cxx"}, Image: "gcc:14", File: "main.cpp",
			Compile: Command{"g++", "-std=gnu++20", "-O2", "-pipe", "-pthread", "-I.", "-o", "main", "{sources}"}, Run: Command{"{dir}/main"},
		}},
		{Name: "java", Definition: Definition{
			Image: "eclipse-temurin:21-jdk", File: "Main.java",
			Compile: Command{"javac", "-J-XX:TieredStopAtLevel=1", "-J-XX:+UseSerialGC", "-J-XX:-UsePerfData", "-encoding", "UTF-8", "-d", ".", "{sources}"},
			Run: Command{"java", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-XX:ActiveProcessorCount={cpus}", "-XX:MaxRAM={memory}",
				"-XX:MaxRAMPercentage=75", "-cp", "{dir}", "Main"},
		}},
	}
}
