package runner

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime"

	"github.com/sandboxd/sandboxd/internal/container"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/netns"
)

// caBundlePath is where a sandbox with a network finds the host's certificates.
const caBundlePath = language.SupportDir + "/ca-certificates.crt"

func textFile(path, format string, args ...any) container.File {
	return container.File{Path: path, Mode: 0o644, Data: fmt.Appendf(nil, format, args...)}
}

// cores is how many threads can be busy under the CPU limit.
func (r *Runner) cores() int { return min(int(math.Ceil(r.Config.CPUs)), runtime.NumCPU()) }

// baseFiles are what every sandbox has, whatever its image.
func (r *Runner) baseFiles() ([]container.File, error) {
	files := []container.File{
		{Path: language.CacheDir, Mode: fs.ModeDir | fs.ModeSticky | 0o777},
		{Path: language.DepsDir, Mode: fs.ModeDir | 0o755},
		// Files in place of these directories keep a Python that runs as root from writing to the sandbox's root.
		{Path: language.SupportDir + "/python/__pycache__", Mode: 0o644},
		{Path: language.PlotsDir + "/__pycache__", Mode: 0o644},
		textFile("etc/hostname", "%s\n", container.Hostname),
		textFile("etc/hosts", "127.0.0.1\tlocalhost\n::1\tip6-localhost\n127.0.1.1\t%s\n", container.Hostname),
		// Nothing listens there. glibc sees that at once; musl would wait for an answer but for the timeout.
		textFile("etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:0 attempts:1\n"),

		// There is no sysfs. These are the files by which runtimes size their thread pools and heaps.
		textFile("sys/devices/system/cpu/online", "0-%d\n", r.cores()-1),
		textFile("sys/fs/cgroup/cpu.max", "%d 100000\n", int64(r.Config.CPUs*100000)),
		textFile("sys/fs/cgroup/memory.max", "%d\n", r.Config.Memory),
		textFile("sys/fs/cgroup/memory.high", "max\n"),
		textFile("sys/fs/cgroup/memory/memory.limit_in_bytes", "%d\n", r.Config.Memory),
		textFile("sys/fs/cgroup/memory/memory.soft_limit_in_bytes", "%d\n", r.Config.Memory),
	}
	// Allocators index arrays by the number of the core that they run on, so these must be true.
	for _, name := range []string{"possible", "present"} {
		if cores, err := os.ReadFile("/sys/devices/system/cpu/" + name); err == nil {
			files = append(files, textFile("sys/devices/system/cpu/"+name, "%s", cores))
		}
	}
	support := language.Support()
	err := fs.WalkDir(support, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := fs.ReadFile(support, name)
		files = append(files, container.File{Path: path.Join(language.SupportDir, name), Mode: 0o644, Data: data})
		return err
	})
	return files, err
}

// ownFiles are what one sandbox has besides.
func (r *Runner) ownFiles(s spec, who account) ([]container.File, error) {
	files := who.files
	if s.role == forREPL { // its packages may come later, when only DepsDir can still change
		files = append(files, container.File{Path: language.NodeModules, Mode: fs.ModeSymlink, Data: []byte(language.DepsDir + language.NodeModules)})
	}
	if !s.network {
		return files, nil
	}
	bundle, err := r.caBundle()
	if len(bundle) > 0 {
		files = append(files, container.File{Path: caBundlePath, Mode: 0o644, Data: bundle})
	}
	return append(files, textFile("etc/resolv.conf", "%s", netns.ResolvConf)), err
}
