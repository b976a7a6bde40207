package mcp_test

import (
	"bytes"
	"image/png"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

var wantAnalysis = regexp.MustCompile(`^list_files read_file run_code run_command write_file
wrote 46 bytes to sales.csv
\(5, 2\)
\{'Lima': 11, 'Oslo': 7, 'Pune': 2\}
\[saved out/\S+\.png, \d+ bytes\]
image/png
$`)

func TestTypeScriptClientAnalysesACSV(t *testing.T) {
	env := sandboxtest.New(t, "images: {python: '"+sandboxtest.Image(t, "data")+"'}")
	client := t.TempDir()
	if err := os.CopyFS(client, os.DirFS("testdata/client")); err != nil {
		t.Fatal(err)
	}
	inClient := func(t *testing.T, name string, args ...string) string {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), name, args...)
		cmd.Dir = client
		out := sandboxtest.Capture(t, cmd)
		if out.Code != 0 {
			t.Fatalf("%s: %v", cmd, out)
		}
		return out.Stdout
	}
	inClient(t, "npm", "ci", "--no-audit", "--no-fund", "--ignore-scripts")

	analyse := func(t *testing.T, transport ...string) {
		t.Helper()
		chart := filepath.Join(t.ArtifactDir(), "chart.png")
		if got := inClient(t, "node", append([]string{"analyse.js", chart}, transport...)...); !wantAnalysis.MatchString(got) {
			t.Errorf("the client printed:\n%s", got)
		}
		checkBars(t, chart)
	}
	t.Run("stdio", func(t *testing.T) {
		analyse(t, "stdio", sandboxtest.Binary(t), "mcp", "--config", env.ConfigFile)
	})
	t.Run("http", func(t *testing.T) {
		srv := env.With(t, "images: {python: '"+sandboxtest.Image(t, "data")+"'}").Serve()
		analyse(t, "http", srv.URL+"/mcp", srv.Key, sandboxtest.Identity(t))
	})
}

// checkBars reads the chart: three bars of matplotlib's first colour, as tall as 11, 7 and 2.
func checkBars(t *testing.T, path string) {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	chart, err := png.Decode(bytes.NewReader(data))
	if err != nil {
		t.Fatal(err)
	}
	var bars []int
	for x, previous := 0, 0; x < chart.Bounds().Dx(); x++ {
		height := 0
		for y := range chart.Bounds().Dy() {
			if r, g, b, _ := chart.At(x, y).RGBA(); r>>8 == 0x1f && g>>8 == 0x77 && b>>8 == 0xb4 {
				height++
			}
		}
		if height > 0 && previous == 0 {
			bars = append(bars, height)
		}
		previous = height
	}
	if len(bars) != 3 || (bars[1]*11+bars[0]/2)/bars[0] != 7 || (bars[2]*11+bars[0]/2)/bars[0] != 2 {
		t.Errorf("the bars are %v pixels tall, want them as 11:7:2", bars)
	}
}
