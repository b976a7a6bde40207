package language

import (
	"embed"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
)

//go:embed support
var support embed.FS

// Support returns the files that every sandbox has under SupportDir.
func Support() fs.FS {
	files, _ := fs.Sub(support, "support") // the name is valid
	return files
}

// Driver is our code inside an interpreter. It reads requests from descriptor 3.
//
// Started ahead, the interpreter has its usual command line, and the driver holds it just before it would
// open the main file. So the interpreter itself runs the program, and the program sees no trace of the driver.
type Driver struct {
	// SearchVar, if set, is a search path that needs SearchDir in front for the driver to be loaded.
	SearchVar, SearchDir string
	// Searched names the variables whose directories are looked in as the interpreter starts.
	Searched []string
	// REPL starts an interpreter that serves one request after another. It is nil where there is none.
	REPL Command
	// startup lists the prefixes of variables that the interpreter reads as it starts.
	startup []string
}

// AheadVar tells a driver to wait for a request, and names the directory to enter then.
const AheadVar = "SANDBOXD_AHEAD"

// PlotsDir holds the matplotlib backend that PlotsVar names.
const (
	PlotsDir = SupportDir + "/plots"
	PlotsVar = "MPLBACKEND=module://sandboxd_plots"
)

// What the loader and the C library read.
func libcStartup() []string {
	return []string{"LD_", "MALLOC_", "GLIBC_", "GCONV_", "LOCPATH=", "LANG", "LC_", "TZ", "PATH=", "HOME=", "OPENSSL_", "SSL_", "SANDBOXD_"}
}

func pythonDriver() *Driver {
	return &Driver{
		SearchVar: "PYTHONPATH", SearchDir: SupportDir + "/python", Searched: []string{"PATH", "PYTHONPATH", "HOME"},
		REPL:    Command{"python3|python", SupportDir + "/python/repl.py"},
		startup: append(libcStartup(), "PYTHON", "_PYTHON", "__PYVENV", "SETUPTOOLS_", "COVERAGE_", "COV_CORE_", "DEB_PYTHON"),
	}
}

func nodeDriver(repl bool) *Driver {
	d := &Driver{startup: append(libcStartup(), "NODE_", "UV_", "V8_", "ICU_", "FORCE_COLOR=", "NO_COLOR=", "OMP_NUM_THREADS=")}
	d.Searched = []string{"PATH"}
	if repl {
		d.REPL = Command{"node", SupportDir + "/node/repl.js"}
	}
	return d
}

// Accepts reports whether a started interpreter can still take these variables.
func (d *Driver) Accepts(env []string) bool {
	return !slices.ContainsFunc(env, func(v string) bool {
		return slices.ContainsFunc(d.startup, func(prefix string) bool { return strings.HasPrefix(v, prefix) })
	})
}

// Request encodes a message to a driver: its length in ten digits, then fields parted by NULs.
// Those are the two counts, the arguments, the variables, and last the code.
func (*Driver) Request(args, env []string, code string) []byte {
	body := strings.Join(slices.Concat([]string{strconv.Itoa(len(args)), strconv.Itoa(len(env))}, args, env, []string{code}), "\x00")
	return fmt.Appendf(nil, "%010d%s", len(body), body)
}
